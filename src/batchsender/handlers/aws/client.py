"""An aiobotocore client: made when needed, with its own retries off and its errors translated.

botocore reads credentials and TLS files once for each client. So a client that is refused is
replaced, and its successor reads them afresh.
"""

# The private attributes that this module uses are aiobotocore's, never a message's.
# ruff: noqa: SLF001

import copy
import inspect
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import anyio
from aiobotocore.config import AioConfig
from aiobotocore.httpsession import AIOHTTPSession
from aiobotocore.session import AioSession
from aiohttp import ClientSession
from botocore.session import Session

from ... import ConfigurationError
from ..sessions import adopt
from .errors import is_refusal, translate
from .models import FastFileLoader, load_models

#: A refused client serves until it is this old, since a new one costs CPU and may call STS. The
#: age doubles with each replacement, up to the second figure.
FIRST_RENEWAL_SECONDS = 1.0
LONGEST_RENEWAL_SECONDS = 8.0

_OPTIONS = sorted(
    set(inspect.signature(Session.create_client).parameters) - {"self", "service_name"}
)
#: The sources of credentials that a session reads only once, by botocore's names for them.
_READ_ONCE = {"env", "shared-credentials-file", "config-file", "custom-process", "boto-config"}


@dataclass(eq=False, slots=True)
class ClientInUse:
    """Owns one aiobotocore client. A `with` block counts as a call, and notices a refusal."""

    client: Any
    keep_until: float
    calls: int = 0
    was_refused: bool = False

    def __enter__(self) -> Any:
        self.calls += 1
        return self.client

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.calls -= 1
        if error is not None:
            has_certificate = bool(self.client.meta.config.client_cert)
            self.was_refused |= is_refusal(error, has_client_certificate=has_certificate)


class AwsClient:
    """Owns the current aiobotocore client, and those that it replaced until their calls end."""

    #: The service's name as AWS writes it, such as "Kinesis".
    service: str
    #: botocore's name for it, if that is not the same in lower case.
    botocore_name = ""

    def __init__(self, session: AioSession | None, options: dict[str, Any]) -> None:
        if unknown := sorted(options.keys() - _OPTIONS):
            raise ConfigurationError(f"{unknown[0]} is not a client option; use one of {_OPTIONS}")
        if not isinstance(session, AioSession | None):
            raise ConfigurationError("session must be an aiobotocore.session.AioSession")
        # The caller's concurrency limits the requests; the pool should not.
        defaults = AioConfig(max_pool_connections=1000, parameter_validation=False)
        # The user's comes first too, since aiobotocore 2 keeps only the first's `connector_args`.
        users = options.get("config") or AioConfig()
        config = users.merge(defaults).merge(users)
        no_retries = AioConfig(retries={"total_max_attempts": 1, "mode": "standard"})
        self._options = {**options, "config": config.merge(no_retries)}
        self._users_session = session
        self._loader: Any = None
        self._current: ClientInUse | None = None
        self._replaced: list[ClientInUse] = []
        self._renewal_seconds = FIRST_RENEWAL_SECONDS
        self._lock = anyio.Lock()

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Any]:
        try:
            with self._usable() or await self._renew() as client:
                yield client
        except Exception as error:
            raise self._translate(error) from None

    def _usable(self) -> ClientInUse | None:
        current = self._current
        if current and current.was_refused and anyio.current_time() >= current.keep_until:
            return None
        return current

    async def _renew(self) -> ClientInUse:
        async with self._lock:
            if usable := self._usable():  # Another call has just made it.
                return usable
            if self._current:
                # Closing it now would cut off the calls of streams that are not refused.
                self._replaced.append(self._current)
                self._current = None
                self._renewal_seconds = min(2 * self._renewal_seconds, LONGEST_RENEWAL_SECONDS)
            await self._close([each for each in self._replaced if not each.calls])
            session = self._fresh_session()
            service = self.botocore_name or self.service.lower()
            await load_models(session, service)
            client = await session.create_client(service, **self._options).__aenter__()
            _adopt_sessions_of(client)
            self._prepare(client)
            self._current = ClientInUse(client, anyio.current_time() + self._renewal_seconds)
            return self._current

    def _fresh_session(self) -> AioSession:
        """A session that has yet to read the credentials, unless they are the user's own."""
        if (session := self._users_session) is None:
            session = AioSession()
            self._loader = self._loader or session.get_component("data_loader")
            self._loader.file_loader = FastFileLoader()
            session.register_component("data_loader", self._loader)  # It has the models cached.
        elif getattr(session._credentials, "method", None) in _READ_ONCE:
            session = copy.copy(session)
            session._credentials = None
        return session

    def _prepare(self, client: Any) -> None:
        """Runs once for each new client."""

    def _translate(self, error: Exception) -> Exception:
        """Return the error to raise in its place."""
        return translate(error, self.service)

    async def aclose(self) -> None:
        if self._current:
            self._replaced.append(self._current)
        self._current = None
        await self._close(list(self._replaced))

    async def _close(self, clients: list[ClientInUse]) -> None:
        for each in clients:
            if each in self._replaced:  # A renewal and `aclose` may run side by side.
                self._replaced.remove(each)
                await each.client.close()


def _adopt_sessions_of(client: Any) -> None:
    """aiobotocore makes an aiohttp session for each proxy, at the first request through it."""
    http = client._endpoint.http_session
    if not isinstance(http, AIOHTTPSession):  # The user's config chose another HTTP library.
        return
    get_session = http._get_session
    adopted: dict[str | None, ClientSession] = {}

    async def get_adopted_session(proxy_url: str | None) -> ClientSession:
        if proxy_url not in adopted:
            adopted[proxy_url] = adopt(await get_session(proxy_url))
        return adopted[proxy_url]

    http._get_session = get_adopted_session
