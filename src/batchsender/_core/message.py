"""The message that carries a payload from `enqueue` to a handler, and the marks left on it."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic, Literal, Self

import msgspec

if TYPE_CHECKING:  # The default makes a bare `Message` mean `Message[Any]`.
    from typing_extensions import TypeVar

    T = TypeVar("T", default=Any)
else:
    from typing import TypeVar

    T = TypeVar("T")

MAX_ERROR_LENGTH = 500
#: In the last error of a job, this stands between the summary and a line for each frame.
TRACEBACK_HEADING = "\nTraceback, innermost first:"
#: The payloads that have a size without being encoded.
SIZED = (bytes, str, bytearray, memoryview)
#: Headers that the library adds once tracing is on. Destinations with no headers leave them out.
ADDED_HEADERS: set[str] = set()

#: Why a handler call did not deliver a message.
#:
#: ===========  ===============================================  ==========================
#: Verdict      Set by                                           Who is at fault
#: ===========  ===============================================  ==========================
#: failed       `fail`, returning it, any other exception        Not known
#: doubtful     `DestinationError(certain=False)`                Probably the destination
#: refused      `BatchRefused`                                   Some message, it is said
#: too_large    `BatchTooLarge`                                  The size of the batch
#: deferred     `defer`, `DestinationError`                      The destination
#: throttled    `RateLimiter.throttle`                           One part of the destination
#: postponed    `postpone`, `RateLimiter.admit`                  Nobody: it was not tried
#: rejected     `reject`, or an answer that is no list           The message, for good
#: ===========  ===============================================  ==========================
Verdict = Literal[
    "failed", "doubtful", "refused", "too_large", "deferred", "throttled", "postponed", "rejected"
]
#: The verdicts with which a destination says that it will not take something in the batch.
REFUSALS = ("refused", "too_large")


class Format(msgspec.Struct, frozen=True, gc=False):
    """How a payload was encoded, in the terms of HTTP and AMQP."""

    #: A media type, such as `application/json`.
    content_type: str
    #: The compression, such as `gzip`.
    content_encoding: str | None = None


class History(msgspec.Struct, gc=False):
    """What has gone wrong for a message. Most messages never need one.

    The handler owns the mark while its call runs. At all other times the engine owns every field.
    """

    retry_count: int = 0
    last_error: str | None = None
    # The mark of the latest call. It is cleared when the next call begins.
    verdict: Verdict | None = None
    retry_after: float | None = None
    #: The RateLimiter that it waits for, or that has just given it a turn.
    limiter: Any = None
    #: The failed attempts that count toward `max_attempts`.
    attempts: int = 0
    #: How many calls its channel had delivered when it last failed alone. None if it never has.
    deliveries_seen: int | None = None
    #: It was in a batch that has been bisected.
    is_in_search: bool = False
    #: How often it has failed alone while its channel delivered others.
    blame: int = 0
    #: The probability that chance would have caused all of those failures.
    odds_of_chance: float = 1.0
    #: The channel's clock for `stuck_after` at the first of those failures.
    blamed_since: float = 0.0
    is_dead_letter: bool = False
    #: As a dead letter, it holds bytes that a user's own codec made for its destination.
    has_custom_encoding: bool = False
    #: Those bytes, if a worker has decoded them for a handler that has no codec itself.
    encoded_form: tuple[bytes, Format] | None = None
    #: Several messages that were given up together have this one. `history_of` copies it first.
    is_shared: bool = False


_KEEP: Any = object()


class Message(msgspec.Struct, Generic[T], eq=False):
    """One event, as a handler receives it. Messages compare by identity.

    `Message[Click]` is a message whose payload is a `Click`.

    A handler reports on one message by marking it with `fail`, `defer`, `postpone` or `reject`.
    Each of these returns the message. The mark holds whether or not the handler returns the message
    too.
    """

    #: The caller's own object or, if the handler has a codec, the encoded bytes.
    payload: T
    channel: str
    #: Groups messages, for their order or their shard.
    key: str | None = None
    headers: Mapping[str, Any] | None = None
    #: How `payload` is encoded. It is None if the handler has no codec.
    format: Format | None = None
    # The rest belongs to the core.
    #: The memory that its payload, key and headers hold. For an object, this is an estimate.
    _size: int = 0
    _accepted_at: float = 0.0
    _id: str | None = None
    _history: History | None = None

    @property
    def id(self) -> str:
        """An id that is unique across processes, and the same on each attempt."""
        if self._id is None:
            new = new_id()
            self._id = self._id or new  # Another thread may have asked meanwhile.
        return self._id

    @property
    def retry_count(self) -> int:
        """0 on the first attempt, 1 on the second, and so on."""
        return self._history.retry_count if self._history else 0

    @property
    def last_error(self) -> str | None:
        """Why the latest attempt failed, or why the message was given up."""
        return self._history.last_error if self._history else None

    @property
    def verdict(self) -> Verdict | None:
        """The mark that the current handler call has left on the message, if any."""
        return self._history.verdict if self._history else None

    @property
    def is_dead_letter(self) -> bool:
        """Whether the message was given up, and has reached this handler through `on_failure`."""
        return self._history is not None and self._history.is_dead_letter

    # Marks. Each returns the message, and holds whether or not the handler also returns it.

    def fail(self, reason: str) -> Self:
        """Have this message retried, with `reason` as its `last_error`."""
        return self._mark("failed", reason)

    def defer(self, reason: str, retry_after: float | None = None) -> Self:
        """Have this message retried, and blame the destination for the failure.

        The failure never counts toward `stuck_after`. With `retry_after` the message waits that
        many seconds, and holds no slot meanwhile.

        Raises:
            ValueError: `retry_after` is not a finite number.
        """
        return self._mark("deferred", reason, checked_retry_after(retry_after))

    def postpone(self, retry_after: float | None = None) -> Self:
        """Hand this message back, because this call did not try it. No attempt is used.

        With `retry_after` the message waits that many seconds.

        Raises:
            ValueError: `retry_after` is not a finite number.
        """
        return self._mark("postponed", None, checked_retry_after(retry_after))

    def reject(self, reason: str) -> Self:
        """Give this message up for good, with `reason` as its `last_error`."""
        return self._mark("rejected", reason)

    def unmark(self) -> Self:
        """Take back an inner handler's mark, because the message was delivered another way."""
        return self._mark(None, None)

    def mark_like(self, other: "Message", reason: str | None = None) -> Self:
        """Copy the mark of `other`, an undelivered copy. `reason` replaces its `last_error`."""
        theirs = history_of(other)
        if theirs.verdict is None:
            return self.fail(reason or RETURNED_AS_FAILED)
        return self._mark(
            theirs.verdict, reason or theirs.last_error, theirs.retry_after, theirs.limiter
        )

    def copy(self, payload: Any = _KEEP) -> "Message":
        """Return a copy for an inner handler, with the same id, no mark and perhaps a new payload.

        Marking the copy does not mark this message.
        """
        size = self._size
        if payload is _KEEP:
            payload = self.payload
        else:
            size = len(payload) if isinstance(payload, SIZED) else 0
        headers = None if self.headers is None else dict(self.headers)
        twin: Message = Message(payload, self.channel, self.key, headers, self.format, size)
        twin._accepted_at = self._accepted_at
        twin._id = self.id
        if self._history is not None:
            twin._history = copy(self._history)
            twin._history.verdict = None
        return twin

    def _mark(
        self,
        verdict: Verdict | None,
        reason: str | None,
        retry_after: float | None = None,
        limiter: object = None,
    ) -> Self:
        history = history_of(self)
        history.verdict = verdict
        history.retry_after = retry_after
        history.limiter = limiter
        if reason is not None:
            history.last_error = as_last_error(reason)
        return self

    def __repr__(self) -> str:
        return f"<Message {self.id} for {self.channel!r}, retry_count={self.retry_count}>"


class FlatMessage(Message, gc=False):
    """Its payload is bytes or text, so it is in no cycle and the collector need never visit it."""


RETURNED_AS_FAILED = "the handler returned it as failed"


def history_of(message: Message) -> History:
    if message._history is None:
        message._history = History()
    elif message._history.is_shared:
        message._history = msgspec.structs.replace(message._history, is_shared=False)
    return message._history


def checked_retry_after(seconds: float | None) -> float | None:
    """None for a wait that is already over, which leaves the usual backoff."""
    if seconds is None:
        return None
    if not isinstance(seconds, int | float) or not math.isfinite(seconds):
        raise ValueError(f"retry_after={seconds!r} is not valid; use a number of seconds")
    return seconds if seconds > 0 else None


def explain_giving_up(messages: Iterable[Message], why: str) -> None:
    # A close may give up a million at once, when memory is at its fullest.
    shared = History(last_error=as_last_error(why), is_shared=True)
    for message in messages:
        if message._history is None:
            message._history = shared
            continue
        earlier = message.last_error
        message._mark(None, f"{why}; last error: {earlier}" if earlier else why)


def has_callers_headers(message: Message) -> bool:
    """Whether the message has headers besides trace context, which a destination may drop."""
    return message.headers is not None and not ADDED_HEADERS.issuperset(message.headers)


# Text.


def as_last_error(reason: object) -> str:
    return printable(str(reason))[:MAX_ERROR_LENGTH]


def without_frames(last_error: str) -> str:
    return last_error.partition(TRACEBACK_HEADING)[0]


def is_unicode(text: str) -> bool:
    """Whether UTF-8 can encode the text. It cannot encode a lone surrogate."""
    return text.isascii() or printable(text) == text


def printable(text: str) -> str:
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


# Sizes and times.

accepted_at = attrgetter("_accepted_at")


def total_size(messages: Iterable[Message]) -> int:
    return sum([message._size for message in messages])


def count_within(messages: Sequence[Message], max_bytes: float) -> int:
    """How many of the first messages fit in `max_bytes`. One always does."""
    if total_size(messages) <= max_bytes:
        return len(messages)
    totals = itertools.accumulate(message._size for message in messages)
    return max(1, sum(total <= max_bytes for total in totals))


# Ids. They are made on demand, because many handlers never ask.


def new_id() -> str:
    return f"{_id_prefix(os.getpid())}{next(_id_counter)}"


def ids_of(messages: list[Message]) -> list[str]:
    """Return the `id` of each message, faster than reading them one by one.

    Use it only in the handler call that holds the messages.
    """
    prefix = f"{_id_prefix(os.getpid())}{next(_id_counter)}."
    for message, suffix in zip(messages, _suffixes(len(messages)), strict=False):
        if message._id is None:
            message._id = prefix + suffix
    return [message._id for message in messages]  # type: ignore[misc]


def _suffixes(count: int) -> Iterable[str]:
    return _USUAL_SUFFIXES if count <= len(_USUAL_SUFFIXES) else map(str, range(count))


_USUAL_SUFFIXES = tuple(map(str, range(500)))


@lru_cache(maxsize=1)
def _id_prefix(pid: int) -> str:
    """It depends on the process id, so that it changes even after a fork that runs no hooks."""
    return f"{os.urandom(10).hex()}-"


_id_counter = itertools.count(1)
if hasattr(os, "register_at_fork"):  # A later process can get the id of one that has ended.
    os.register_at_fork(after_in_child=_id_prefix.cache_clear)
