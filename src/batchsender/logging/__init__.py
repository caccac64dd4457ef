"""A `logging.Handler` that ships records through a sender, and never the sender's own."""

import inspect
import logging
import math
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType
from typing import Any, Protocol
from weakref import WeakSet

from .._core.blocking.lifecycle import holds_loggings_lock
from .._core.blocking.sender import BlockingSender, blocking_lifecycle_of
from .._core.errors import BatchSenderError, ConfigurationError
from .._core.event_time import record_time
from .._core.forks import renew_after_fork
from .._core.message import printable
from .._core.runtime.exits import at_any_exit
from .._core.runtime.loop import Loop
from .._core.runtime.signal_handlers import has_a_signal_handler, is_the_main_thread
from .._core.runtime.tasks import current_task
from .._core.sender import QueueMessageSender, lifecycle_of
from .records import as_dict

__all__ = ["LogHandler"]

NOTICE_INTERVAL = 60.0

_CORE_FOLDER = os.path.dirname(inspect.getfile(QueueMessageSender))


class _Sender(Protocol):
    def enqueue(self, payload: Any, channel: str, /) -> None: ...


class _ThisThread(threading.local):
    # Not a context variable, which the callbacks that `enqueue` schedules would inherit.
    is_emitting = False


_this_thread = _ThisThread()
_handlers: "WeakSet[LogHandler]" = WeakSet()
_loops_with_logs: WeakSet[Loop] = WeakSet()


class LogHandler(logging.Handler):
    """A `logging.Handler` that enqueues each record on a sender's `channel`.

    The payload is a dict or, if the handler has a formatter, the formatted text. Logging never
    raises, and never waits for room in the buffer.

    The attribute `dropped_count` counts records that the sender refused, or that could not be
    formatted. `withheld_count` counts records that were logged while shipping logs, and so were not
    shipped.
    """

    def __init__(
        self,
        sender: _Sender,
        channel: str = "logs",
        *,
        level: int | str = logging.NOTSET,
        flush_timeout: float = 5.0,
    ) -> None:
        if isinstance(sender, type) or not callable(getattr(sender, "enqueue", None)):
            raise ConfigurationError(f"a {type(sender).__name__} is no sender; pass a sender")
        if not isinstance(channel, str) or not channel:
            raise ConfigurationError(f"channel={channel!r} is not valid; use a name such as 'logs'")
        if not isinstance(flush_timeout, int | float) or not 0 <= flush_timeout < math.inf:
            raise ConfigurationError(f"{flush_timeout=} is not valid; use 0 or more seconds")
        self.sender = sender
        self.channel = channel
        self.flush_timeout = flush_timeout
        self._begin_counting()
        super().__init__(level)
        _handlers.add(self)
        renew_after_fork(self._after_fork)

    def _begin_counting(self) -> None:
        #: Records that the sender refused, or that could not be formatted.
        self.dropped_count = 0
        #: Records that were logged while shipping logs, and so were not shipped.
        self.withheld_count = 0
        self._notices = _Notices()

    _after_fork = _begin_counting

    def handle(self, record: logging.LogRecord) -> bool:
        """It skips the usual lock, since `enqueue` may wait for the loop, which logs too."""
        passed = self.filter(record)
        if passed:
            self.emit(passed if isinstance(passed, logging.LogRecord) else record)
        return bool(passed)

    def emit(self, record: logging.LogRecord) -> None:
        was_emitting = _this_thread.is_emitting
        interrupted_time = record_time.seconds
        try:
            _this_thread.is_emitting = True
            record_time.seconds = record.created
            if (was_emitting or _is_from_shipping(record)) and not _is_from_a_signal(record):
                self._withhold(record)
            else:
                payload = printable(self.format(record)) if self.formatter else as_dict(record)
                self.sender.enqueue(payload, self.channel)
        except Exception as error:
            self.dropped_count += 1
            # Only the library's own errors are known to quote no payload.
            detail = f": {error}" if isinstance(error, BatchSenderError) else ""
            self._notices.note("dropped", type(error).__name__ + detail)
        finally:
            _this_thread.is_emitting = was_emitting
            record_time.seconds = interrupted_time
        self._notices.say_what_is_due(self.channel)

    def _withhold(self, record: logging.LogRecord) -> None:
        """Treat it as `logging` would if no `LogHandler` existed."""
        self.withheld_count += 1
        if hasattr(record, "_was_withheld"):  # Another LogHandler has dealt with it.
            return
        record._was_withheld = True
        if any(record.levelno >= handler.level for handler in _other_handlers(record)):
            return
        if logging.lastResort and record.levelno >= logging.lastResort.level:
            logging.lastResort.handle(record)
        else:
            self._notices.note("withheld", "logged while shipping; another handler can show them")

    def flush(self) -> None:
        """Wait up to `flush_timeout` seconds for a `BlockingSender` to send its messages.

        It does not wait if the caller holds logging's lock. It cannot wait for a
        `QueueMessageSender`: await that sender's own `flush` or `aclose`.
        """
        if holds_loggings_lock():
            return
        flush = getattr(self.sender, "flush", None)
        if isinstance(self.sender, BlockingSender):
            # Its own `flush` would let `logging.shutdown` restart a sender that the exit drained.
            flush = blocking_lifecycle_of(self.sender).flush_for_the_library
        if flush and not inspect.iscoroutinefunction(flush):
            with suppress(Exception):  # For example, the caller is on the sender's own thread.
                flush(self.flush_timeout)

    def close(self) -> None:
        """It stays usable, since `dictConfig` closes even the handlers that it leaves in place."""
        self._notices.say_what_is_due(self.channel, everything=True)
        super().close()


class _Notices:
    """Tells stderr of records not shipped: at once, and then at intervals."""

    def __init__(self) -> None:
        self._unsaid: Counter[str] = Counter()
        self._reasons: dict[str, str] = {}
        self._quiet_until: dict[str, float] = {}

    def note(self, fate: str, reason: str) -> None:
        self._reasons[fate] = reason
        self._unsaid[fate] += 1

    def say_what_is_due(self, channel: str, *, everything: bool = False) -> None:
        for fate in list(self._unsaid):
            now = time.monotonic()
            if everything or now >= self._quiet_until.get(fate, now):
                self._quiet_until[fate] = now + NOTICE_INTERVAL
                if count := self._unsaid.pop(fate, 0):
                    _say(f"{fate} {count} log record(s) for {channel!r}: {self._reasons[fate]}")


def _say(text: str) -> None:
    with suppress(Exception):  # stderr may be closed, or in use by the code that was interrupted.
        sys.stderr.write(f"batchsender: {text}\n")


@at_any_exit
def _say_what_the_exit_loses() -> None:
    for handler in list(_handlers):
        handler._notices.say_what_is_due(handler.channel, everything=True)


# What must not be shipped.


def _is_from_shipping(record: logging.LogRecord) -> bool:
    """Whether the record comes from the work of a sender that carries logs.

    Every such sender counts. Otherwise two of them could keep each other busy for ever.
    """
    task = current_task.get()
    if task is not None:
        loop = task.owner.loop
        # The loop is remembered, since a task that a handler started may outlive its session.
        if loop in _loops_with_logs:
            return True
        if any(sender is None or _runs_on(sender, loop) for sender in _senders_with_logs()):
            _loops_with_logs.add(loop)
            return True
    # The sender also logs between its tasks, perhaps to a logger that the program uses too.
    return str(record.pathname).startswith(_CORE_FOLDER) and any(
        sender is None or lifecycle_of(sender).logger.name == record.name
        for sender in _senders_with_logs()
    )


def _runs_on(sender: QueueMessageSender, loop: Loop) -> bool:
    session = lifecycle_of(sender).session
    return session is not None and session.loop is loop


def _senders_with_logs() -> Iterator[QueueMessageSender | None]:
    """None for an object of another kind, which might pass records on to any sender."""
    for handler in list(_handlers):
        sender = handler.sender
        if isinstance(sender, BlockingSender):
            sender = blocking_lifecycle_of(sender).sender
        yield sender if isinstance(sender, QueueMessageSender) else None


def _is_from_a_signal(record: logging.LogRecord) -> bool:
    """A signal handler only interrupts the shipping. The search is too slow for DEBUG chatter."""
    if record.levelno <= logging.DEBUG or not is_the_main_thread():
        return False
    return has_a_signal_handler(_frames_since_shipping(sys._getframe(2)))


def _frames_since_shipping(frame: FrameType | None) -> Iterator[FrameType]:
    while frame and frame.f_code is not LogHandler.emit.__code__:
        if frame.f_code.co_flags & inspect.CO_COROUTINE:
            return
        yield frame
        frame = frame.f_back


def _other_handlers(record: logging.LogRecord) -> Iterator[logging.Handler]:
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger:
        for handler in logger.handlers:
            if not isinstance(handler, LogHandler | logging.NullHandler):
                yield handler
        logger = logger.parent if logger.propagate else None
