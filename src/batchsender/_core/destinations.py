"""The handlers of one run: opened once, called, and closed."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial

import anyio

from .errors import DestinationError
from .handler import MessageHandler, describe, read_outcome
from .message import Message, history_of
from .pace import QUANTUM
from .route import Route
from .tasks import Task, Tasks, call_function


class _Opening:
    def __init__(self, handler: MessageHandler) -> None:
        self.handler = handler
        self.is_open = False
        self.lock = anyio.Lock(fast_acquire=True)

    async def ensure(self) -> None:
        if self.is_open and not self.lock.locked():  # while it is locked, earlier batches wait
            return
        async with self.lock:
            try:
                if not self.is_open:
                    await call_function(self.handler.open)
            except DestinationError:
                raise
            except Exception as error:
                raise DestinationError(f"opening the handler: {describe(error)}") from error
            self.is_open = True


class Destinations:
    def __init__(self, tasks: Tasks, logger: logging.Logger) -> None:
        self._tasks = tasks
        self._logger = logger
        self._openings: dict[int, _Opening] = {}

    def open(self, handler: MessageHandler, timeout: float) -> None:
        if id(handler) not in self._openings:
            done = partial(self._log_error, "a handler did not open; its batches will try again")
            self._tasks.spawn(self._opening(handler).ensure, timeout, done)

    async def close_all(self, timeout: float) -> None:
        while self._openings:
            _, opening = self._openings.popitem()
            done = partial(self._log_error, "a handler did not close cleanly")
            self._tasks.spawn(partial(call_function, opening.handler.aclose), timeout, done)
        await self._tasks.wait(timeout + 0.1)

    async def send(self, handler: MessageHandler, messages: list[Message], channel: str) -> object:
        await self._opening(handler).ensure()
        returned = await call_function(handler.send_batch, list(messages), channel)
        if isinstance(returned, Iterable) and not isinstance(returned, (str, bytes, Mapping)):
            return list(returned)
        return returned

    async def hand_over(self, route: Route, messages: list[Message], channel: str) -> list[Message]:
        """Send messages that were made for another handler, and return those not taken."""
        originals = {}
        for message in messages:
            try:
                originals[route.adopt(message)] = message
            except Exception as error:
                message.fail(describe(error))
        batch, not_taken = list(originals), []
        while batch:
            outcome = read_outcome(batch, await self.send(route.handler, batch, channel), None)
            not_taken += outcome.failed + outcome.rejected
            batch = outcome.postponed  # on_failure has no scheduler, so they wait here
            for history in map(history_of, batch):
                history.verdict = history.pace = None
            await anyio.sleep(QUANTUM if batch else 0)
        return [originals[copy].fail(str(copy.last_error)) for copy in not_taken]

    def _opening(self, handler: MessageHandler) -> _Opening:
        if id(handler) not in self._openings:
            self._openings[id(handler)] = _Opening(handler)
        return self._openings[id(handler)]

    def _log_error(self, text: str, task: Task) -> None:
        if task.error is not None and not task.is_cancelled:
            with suppress(Exception):  # a broken log handler must not stop the sender
                self._logger.warning("%s: %s", text, describe(task.error))
