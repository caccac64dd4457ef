"""Opens the handlers of one session, calls them, and closes them."""

import logging
import random
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from ..engine.destination import Destination, StandIn
from ..errors import DestinationError
from ..handler import MessageHandler, as_list, describe
from ..log_throttle import log_safely
from ..message import Message, accepted_at, as_last_error
from .adapters import send_function_of
from .dead_letters import LettersToAHandler
from .loop import Cancel
from .tasks import Task, Tasks, as_async

#: Nobody waits for an attempt in the background, so it need not follow a very short backoff.
LEAST_REOPEN_SECONDS = 0.05


class Opening:
    """Owns one handler's state of being open. It lives on the loop's thread."""

    def __init__(self, handler: MessageHandler) -> None:
        self.handler = handler
        #: Each is told why an attempt to open has failed, or None after one that succeeded.
        self.listeners: list[Callable[[str | None], None]] = []
        self.attempts = 0
        self.is_open = False
        #: It is open, and no batch still waits to learn that. None may overtake such a batch.
        self.is_ready = False
        self._lock = anyio.Lock(fast_acquire=True)

    async def ensure(self) -> None:
        """Raises DestinationError if `open` fails."""
        async with self._lock:
            if not self.is_open:
                await self._open()
        self.is_ready = not self._lock.locked()

    async def _open(self) -> None:
        self.attempts += 1
        try:
            await as_async(self.handler.open)()
        except Exception as error:
            self.report(error)
            if isinstance(error, DestinationError) and error.certain:
                raise
            raise DestinationError(f"opening the handler: {describe(error)}") from error
        self.is_open = True
        self.report(None)

    def report(self, error: BaseException | None) -> None:
        reason = None if error is None else as_last_error(f"opening the handler: {describe(error)}")
        for listener in self.listeners:
            listener(reason)


class HandlerInvoker:
    """Owns the open handlers of one session. It lives on the loop's thread."""

    def __init__(self, tasks: Tasks, logger: logging.Logger) -> None:
        self._tasks = tasks
        self._logger = logger
        #: By the `id` of the handler. One that also serves as `on_failure` is opened only once.
        self._openings: dict[int, Opening] = {}
        self._entries: dict[Destination, tuple[Opening, Callable[..., Awaitable[object]]]] = {}
        self._timers: dict[Opening, Cancel] = {}
        self._jitter = random.Random().random
        self._is_stopped = False

    async def send(self, destination: Destination, messages: list[Message], channel: str) -> object:
        """Return the handler's answer, for `read_outcome`."""
        if not messages:
            return []
        if destination.stand_ins and (
            stand_in := destination.stand_in_for(min(map(accepted_at, messages)))
        ):
            return await _send_to_a_stand_in(stand_in, messages, channel)
        opening, send_batch = self._entries.get(destination) or self._add(destination)
        if not opening.is_ready:
            await opening.ensure()
        return as_list(await send_batch(list(messages), channel))

    def _add(self, destination: Destination) -> tuple[Opening, Callable[..., Awaitable[object]]]:
        handler = destination.handler
        owner = handler.inner if isinstance(handler, LettersToAHandler) else handler
        opening = self._openings.setdefault(id(owner), Opening(owner))
        opening.listeners.append(destination.report_opening)
        self._entries[destination] = opening, send_function_of(handler)
        return self._entries[destination]

    def open(self, destination: Destination) -> None:
        """Open it in the background, and go on trying until that succeeds.

        Batches try too. But a readiness probe may keep them all away while the handler is not open.
        """
        if destination not in self._entries and not destination.is_replaced:
            opening, _ = self._add(destination)
            if len(opening.listeners) == 1:
                self._try_to_open(opening, destination, 0)

    def _try_to_open(self, opening: Opening, destination: Destination, failures: int) -> None:
        def ended(task: Task) -> None:
            if task.error is None or task.is_cancelled:
                return
            if task.timed_out and not opening.is_open:
                opening.report(task.error)
            if not failures:
                self._log_error("a handler did not open, and will be tried again", task)
            self._open_later(opening, destination, failures + 1)

        self._tasks.spawn(opening.ensure, destination.settings.handler_timeout, ended)

    def _open_later(self, opening: Opening, destination: Destination, failures: int) -> None:
        def try_again() -> None:
            is_busy = destination.slots.running or destination.is_replaced
            if opening.attempts == attempts and not is_busy:
                self._try_to_open(opening, destination, failures)
            else:  # A batch has tried meanwhile, which is enough for a destination that is down.
                self._open_later(opening, destination, failures + 1)

        attempts = opening.attempts
        if not (opening.is_open or self._is_stopped):
            delay = max(destination.policy.delay(failures, self._jitter()), LEAST_REOPEN_SECONDS)
            self._timers[opening] = self._tasks.loop.call_later(delay, try_again)

    def stop_opening(self) -> None:
        self._is_stopped = True
        while self._timers:
            self._timers.popitem()[1]()

    async def close_all(self, timeout: float) -> None:
        self.stop_opening()
        while self._openings:
            _, opening = self._openings.popitem()
            ended = partial(self._log_error, "a handler did not close cleanly")
            self._tasks.spawn(as_async(opening.handler.aclose), timeout, ended)
        await self._tasks.wait(timeout + 0.1)

    def _log_error(self, text: str, task: Task) -> None:
        if task.error is not None and not task.is_cancelled:
            log_safely(self._logger, logging.WARNING, "%s: %s", text, describe(task.error))


async def _send_to_a_stand_in(stand_in: StandIn, messages: list[Message], channel: str) -> object:
    for message in messages:
        if message._accepted_at > stand_in.until:
            message.postpone()
    theirs = [message for message in messages if message.verdict is None]
    return as_list(await stand_in.handler.send_batch(theirs, channel))
