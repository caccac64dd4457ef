"""The handlers of one run: opened once, called, and closed."""

import logging
from collections.abc import Iterable, Mapping
from functools import partial

import anyio

from ..binding import HandlerBinding
from ..errors import DestinationError
from ..handler import MessageHandler, describe, read_outcome
from ..log_throttle import log_safely
from ..message import Message, history_of
from ..rate_limiter import QUANTUM
from .tasks import Task, Tasks, as_async


class _Opening:
    def __init__(self, handler: MessageHandler) -> None:
        self.handler = handler
        self.send_batch = as_async(handler.send_batch)
        self.is_ready = self._is_open = False
        self._lock = anyio.Lock(fast_acquire=True)

    async def ensure(self) -> None:
        async with self._lock:
            try:
                if not self._is_open:
                    await as_async(self.handler.open)()
            except DestinationError:
                raise
            except Exception as error:
                raise DestinationError(f"opening the handler: {describe(error)}") from error
            self._is_open = True
        self.is_ready = not self._lock.locked()  # while it is locked, earlier batches wait


class HandlerInvoker:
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
            self._tasks.spawn(as_async(opening.handler.aclose), timeout, done)
        await self._tasks.wait(timeout + 0.1)

    async def send(self, handler: MessageHandler, messages: list[Message], channel: str) -> object:
        opening = self._opening(handler)
        if not opening.is_ready:
            await opening.ensure()
        returned = await opening.send_batch(list(messages), channel)
        is_a_collection = type(returned) is not list and isinstance(returned, Iterable)
        if is_a_collection and not isinstance(returned, (str, bytes, Mapping)):
            return list(returned)
        return returned

    async def hand_over(
        self, binding: HandlerBinding, messages: list[Message], channel: str
    ) -> list[Message]:
        """Send messages that were made for another handler, and return those not taken."""
        originals = {}
        for message in messages:
            try:
                originals[binding.adopt(message)] = message
            except Exception as error:
                message.fail(describe(error))
        batch, not_taken = list(originals), []
        while batch:
            outcome = read_outcome(batch, await self.send(binding.handler, batch, channel), None)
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
            log_safely(self._logger, logging.WARNING, "%s: %s", text, describe(task.error))
