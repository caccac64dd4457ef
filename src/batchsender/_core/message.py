"""The envelope that carries a payload from `enqueue` to a handler."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, Literal, Self

import msgspec

from .codec import Format
from .rate_limiter import AT_ONCE, RateLimiter

MAX_ERROR_LENGTH = 500
# Headers that the library adds, once tracing is on. HandlerInvoker with no headers leave them out.
ADDED_HEADERS: set[str] = set()

Verdict = Literal["failed", "deferred", "rejected", "postponed", "throttled"]


class History(msgspec.Struct, gc=False):
    """What went wrong for a message. Most never need one."""

    retry_count: int = 0
    last_error: str | None = None
    verdict: Verdict | None = None  # on the current attempt
    blamed_since: float | None = None  # a reading of Progress.seconds
    pace: RateLimiter | None = None  # that it waits for, or that has just given it a turn


class Message(msgspec.Struct, eq=False):
    """One payload on its way. Messages compare by identity.

    Under a handler with a codec, `payload` is the encoded bytes and `format` says what they are.
    Otherwise `payload` is the caller's own object and `format` is None.
    """

    payload: Any
    channel: str
    key: str | None = None
    headers: Mapping[str, Any] | None = None
    format: Format | None = None
    # The rest belongs to the core.
    _size: int = 0
    _accepted_at: float = 0.0
    _id: str | None = None
    _history: History | None = None

    @property
    def id(self) -> str:
        """Unique across processes, and the same on each attempt."""
        if self._id is None:
            new = new_id()
            self._id = self._id or new  # another thread may have asked meanwhile
        return self._id

    @property
    def retry_count(self) -> int:
        """0 on the first attempt, 1 on the second, and so on."""
        return self._history.retry_count if self._history else 0

    @property
    def last_error(self) -> str | None:
        """Why the latest attempt failed, or why the message was given up."""
        return self._history.last_error if self._history else None

    def fail(self, reason: str) -> Self:
        """Have this message retried, with `reason` as its `last_error`."""
        return self._mark("failed", reason)

    def defer(self, reason: str) -> Self:
        """As `fail`, when the destination is at fault: it never counts toward `stuck_after`."""
        return self._mark("deferred", reason)

    def reject(self, reason: str) -> Self:
        """Give this message up for good, whether or not the handler also returns it."""
        return self._mark("rejected", reason)

    def _mark(self, verdict: Verdict | None, reason: str) -> Self:
        history = history_of(self)
        history.verdict = verdict
        history.last_error = as_last_error(reason)
        return self

    def __repr__(self) -> str:
        return f"<Message {self.id} for {self.channel!r}, retry_count={self.retry_count}>"


class FlatMessage(Message, gc=False):
    """Its payload is bytes or text, so it is in no cycle and the collector need never visit it."""


def has_callers_headers(message: Message) -> bool:
    return message.headers is not None and not ADDED_HEADERS.issuperset(message.headers)


def as_last_error(reason: object) -> str:
    return printable(str(reason))[:MAX_ERROR_LENGTH]


def is_unicode(text: str) -> bool:
    """False for text with a lone surrogate, which UTF-8 cannot hold."""
    return text.isascii() or printable(text) == text


def printable(text: str) -> str:
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def history_of(message: Message) -> History:
    global _newest_history
    if message._history is None:
        message._history = _newest_history = History()
    return message._history


def newest_history() -> History:
    """While this stays the same, no message has been marked for the first time."""
    return _newest_history


_newest_history = History()


def new_id() -> str:
    return f"{_id_prefix}{next(_id_counter)}"


def ids_of(messages: list[Message]) -> list[str]:
    """As `id` for each, with no call for each. Only for the handler call that has them."""
    prefix = f"{_id_prefix}{next(_id_counter)}."
    for message, suffix in zip(messages, _suffixes(len(messages)), strict=False):
        if message._id is None:
            message._id = prefix + suffix
    return [message._id for message in messages]  # type: ignore[misc]


def _suffixes(count: int) -> Iterable[str]:
    return _USUAL_SUFFIXES if count <= len(_USUAL_SUFFIXES) else map(str, range(count))


_USUAL_SUFFIXES = tuple(map(str, range(500)))


def pace_of(message: Message) -> RateLimiter | None:
    return message._history.pace if message._history else None


def postpone(message: Message, pace: RateLimiter = AT_ONCE) -> None:
    """For built-in handlers: this was not tried, and is to come again when `pace` allows."""
    history = history_of(message)
    history.verdict, history.pace = "postponed", pace


def mark_throttled(message: Message, pace: RateLimiter, reason: str) -> None:
    """As `postpone`, after an attempt. It slows `pace` and nothing else in the channel."""
    history_of(message._mark("throttled", reason)).pace = pace


def needs_a_turn(message: Message, pace: RateLimiter) -> bool:
    """False if `pace` has just given it one, or if it is a retry, which has waited already."""
    return message._history is None or message._history.pace not in (pace, None)


def explain_giving_up(messages: Iterable[Message], why: str) -> None:
    for message in messages:
        earlier = message.last_error
        message._mark(None, f"{why}; last error: {earlier}" if earlier else why)


accepted_at = attrgetter("_accepted_at")


def total_size(messages: Iterable[Message]) -> int:
    return sum([message._size for message in messages])


def count_within(messages: Sequence[Message], max_bytes: int) -> int:
    """How many of the first messages fit in `max_bytes`; one always does."""
    if total_size(messages) <= max_bytes:
        return len(messages)
    totals = itertools.accumulate(message._size for message in messages)
    return max(1, sum(total <= max_bytes for total in totals))


def _renew_id_prefix() -> None:
    global _id_prefix
    _id_prefix = f"{os.urandom(10).hex()}-"


_id_prefix: str
_id_counter = itertools.count(1)
_renew_id_prefix()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_id_prefix)
