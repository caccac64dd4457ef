"""A queue's drivers, one for each event loop, and the bounds on every call of them."""

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar
from urllib.parse import unquote

import anyio
from anyio.lowlevel import EventLoopToken, current_token

from .._core.errors import BatchSenderError, ConfigurationError, DestinationError, SpoolError
from .._core.forks import keep_inherited, renew_after_fork
from .._core.handler import describe
from .driver import Driver
from .errors import QueueError

T = TypeVar("T")

CALL_SECONDS = 30.0
GOODBYE_SECONDS = 5.0

_SECRET = re.compile(r"://[^:/]*:(.+)@|[?&](?:password|sig|token)=([^&]+)", re.IGNORECASE)


class Connection:
    """Senders, workers and `async with` may share one; the last to leave a loop closes it there."""

    def __init__(self, driver: Driver, url: str) -> None:
        self.model = driver
        self.url = url
        self.scheme = url.partition("://")[0].lower()
        found = [text for match in _SECRET.findall(url) for text in match if text]
        self._secrets = sorted({*found, *map(unquote, found), *driver.secrets} - {""}, key=len)
        self._drivers: dict[EventLoopToken, Driver] = {}
        self._users: Counter[EventLoopToken] = Counter()
        renew_after_fork(self._after_fork)

    def _after_fork(self) -> None:
        keep_inherited(self._drivers)
        self._drivers, self._users = {}, Counter()

    def enter(self) -> None:
        self._users[current_token()] += 1

    async def leave(self) -> None:
        loop = current_token()
        self._users[loop] -= 1
        if self._users[loop] <= 0:
            del self._users[loop]
            if driver := self._drivers.pop(loop, None):
                with anyio.move_on_after(GOODBYE_SECONDS, shield=True), suppress(Exception):
                    await driver.aclose()

    async def call(
        self, request: Callable[[Driver], Awaitable[T]], timeout: float | None = None
    ) -> T:
        seconds = min(timeout or CALL_SECONDS, CALL_SECONDS)
        driver = self._drivers.get(loop := current_token()) or self._new_driver(loop)
        try:
            with anyio.move_on_after(seconds):
                return await request(driver)
            driver.drop_connections()
            reason = f"no answer within {seconds:g} s"
        except ConfigurationError:
            raise
        except (DestinationError, SpoolError) as error:
            reason = str(error)
        except BatchSenderError:
            raise
        except Exception as error:
            reason = describe(error).partition("\n")[0]  # a database quotes its values below
        raise self.failure(reason)

    def failure(self, reason: str) -> QueueError:
        for secret in reversed(self._secrets):
            reason = reason.replace(secret, "***")
        return QueueError(f"the {self.scheme} queue: {reason}")

    def _new_driver(self, loop: EventLoopToken) -> Driver:
        is_asyncio = isinstance(loop.native_token, asyncio.AbstractEventLoop)
        if not (is_asyncio or self.model.runs_on_trio):
            raise ConfigurationError(f"a {self.scheme} queue needs asyncio, and this is trio")
        # Or a program that calls `asyncio.run` for each request would run out of sockets.
        for ended in filter(_has_ended, list(self._drivers)):
            self._drivers.pop(ended, None)
        driver = self._drivers[loop] = self.model.for_a_loop()
        return driver


def _has_ended(loop: EventLoopToken) -> bool:
    try:
        loop.try_run_sync_soon(lambda: None)
    except anyio.RunFinishedError:
        return True
    return False
