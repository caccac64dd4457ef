"""The handler contract: what the sender asks of a destination, and how it reads the answer."""

import sys
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from typing import Literal, Protocol

import msgspec

from .codec import Codec
from .errors import BatchRefused, BatchTooLarge, DestinationError
from .message import RETURNED_AS_FAILED, Message, Verdict, history_of

#: The value of a handler's limit, such as `max_batch_bytes`, when there is no limit.
NO_LIMIT = sys.maxsize


class MessageHandler(Protocol):
    """The interface to a destination. Subclass it and write `send_batch`; the rest has defaults.

    One handler object is one destination, however many channels use it. A handler never retries,
    splits or buffers, because the sender does all three.
    """

    #: The most messages in one call of `send_batch`.
    max_batch_messages: int = NO_LIMIT
    #: The most bytes in one call of `send_batch`.
    max_batch_bytes: int = NO_LIMIT
    #: The largest message that `enqueue` accepts. By default this is `max_batch_bytes`. A message
    #: that is larger than `max_batch_bytes` is sent alone.
    max_message_bytes: int = NO_LIMIT

    #: Encodes each payload in `enqueue`. With None, the handler gets the caller's own objects.
    codec: Codec | None = None

    #: What an ordered channel must do about the messages of one key within a batch:
    #: nothing ("kept"), send again all that follow a failed one ("resend_after_failure"),
    #: or never put two in a batch ("one_per_key").
    ordering: Literal["kept", "resend_after_failure", "one_per_key"] = "kept"

    #: True if the destination keeps order only among messages that have the same key. On an ordered
    #: channel, a message with no key then gets one that all such messages share.
    partitions_by_key: bool = False

    #: True if one batch may go to several places. A worker then does not pause the whole channel
    #: while one place is down. Nor does a sender, for messages that are deferred with a
    #: `retry_after` of their own.
    has_several_destinations: bool = False

    #: The SQLite file that it writes to. A sender refuses a handler whose file is its own spool.
    sqlite_file: str | None = None

    #: The kind of destination in OpenTelemetry's terms, such as "rabbitmq".
    messaging_system: str | None = None

    def check(self, message: Message) -> None:
        """Raise `InvalidMessage` if the message could never be sent. This runs inside `enqueue`."""
        return

    async def open(self) -> None:
        """Connect. The sender calls this in the background, and retries until it succeeds."""
        return

    async def aclose(self) -> None:
        """Disconnect. The sender calls this when it closes, whether or not `open` succeeded."""
        return

    def why_blocked(self) -> str | None:
        """Return the destination's reason for taking nothing, if it has given one.

        `health()` calls this, from any thread.
        """
        return None

    def destination_name(self, channel: str) -> str:
        """Return the stream, queue or topic that the channel's messages go to, for traces."""
        return channel

    async def send_batch(self, messages: list[Message], channel: str) -> Iterable[Message]:
        """Send the batch, and return the messages that were not delivered.

        Return `[]` if all were delivered. Raising fails the whole batch.
        """
        ...


class Outcome(msgspec.Struct):
    """Where each message of one handler call ended up. Each list keeps the batch's order."""

    sent: list[Message]
    #: Tried in vain, and to be retried after a backoff.
    failed: list[Message]
    rejected: list[Message]
    #: The handler has said when they may come again: after a delay, or at a rate limiter's turn.
    delayed: list[Message]
    error: BaseException | None = None
    timed_out: bool = False

    @property
    def retry_after(self) -> float | None:
        """The pause that the whole destination has asked for."""
        return self.error.retry_after if isinstance(self.error, DestinationError) else None


def read_outcome(
    messages: list[Message], returned: object, error: BaseException | None, timed_out: bool = False
) -> Outcome:
    """Sort a batch by what its handler returned or raised, and by the marks that it left."""
    if error is not None:
        # A pause that the error asks for holds the whole destination, so no message needs its own.
        _mark_raised(messages, error, None)
    elif type(returned) is not list or returned:
        _mark_returned(messages, returned)
    elif not [message for message in messages if message._history is not None]:
        return Outcome(messages, [], [], [])

    outcome = Outcome([], [], [], [], error, timed_out)
    for message in messages:
        history = message._history
        if history is None or history.verdict is None:
            outcome.sent.append(message)
        elif history.verdict == "rejected":
            outcome.rejected.append(message)
        elif history.verdict in ("postponed", "throttled") or history.retry_after:
            outcome.delayed.append(message)
        else:
            outcome.failed.append(message)
    return outcome


def mark_failed(messages: Iterable[Message], error: BaseException) -> None:
    """Mark these messages as raising `error` would mark a whole batch. Earlier marks stay."""
    _mark_raised(
        messages, error, error.retry_after if isinstance(error, DestinationError) else None
    )


def _mark_raised(
    messages: Iterable[Message], error: BaseException, retry_after: float | None
) -> None:
    verdict: Verdict = "failed"
    if isinstance(error, DestinationError):
        verdict = "deferred" if error.certain or error.retry_after else "doubtful"
    elif isinstance(error, BatchRefused):
        verdict = "too_large" if isinstance(error, BatchTooLarge) else "refused"
    reason = describe(error)
    for message in messages:
        if message.verdict is None:
            message._mark(verdict, reason, retry_after)


def _mark_returned(messages: list[Message], returned: object) -> None:
    verdict: Verdict
    if bug := find_bug(messages, returned):
        blamed, verdict = messages, "rejected"
        reason = f"the handler returned {bug}; it must return a list of the messages that failed"
    else:
        assert isinstance(returned, list)
        blamed, verdict, reason = returned, "failed", RETURNED_AS_FAILED
    for message in blamed:
        if message.verdict is None:
            message._mark(verdict, reason)


def as_list(returned: object) -> object:
    """A handler may answer with any collection. What is no collection stays as it is."""
    if type(returned) is list or isinstance(returned, str | bytes):
        return returned
    if isinstance(returned, Mapping) and returned:
        return messages_in(returned) or returned
    return list(returned) if isinstance(returned, Iterable) else returned


def messages_in(returned: object) -> list[Message]:
    """The messages in whatever a function returned, which may as well be some client's reply."""
    if isinstance(returned, Message):
        return [returned]
    if isinstance(returned, Mapping):
        groups = [value for value in returned.values() if isinstance(value, list | tuple | set)]
        items: Iterable[object] = chain(returned, returned.values(), *groups)
    elif isinstance(returned, Collection | Iterator):
        try:
            rest = (item for item in returned if item is not None)
            first = next(rest)
        except Exception:  # It is empty, or it is a database cursor with no rows to give.
            return []
        items = chain([first], rest) if isinstance(first, Message) else ()
    else:
        return []
    return [item for item in items if isinstance(item, Message)]


def find_bug(messages: list[Message], returned: object) -> str | None:
    """What the handler returned, unless that is a list of messages of its batch."""
    if not isinstance(returned, list):
        return "None" if returned is None else f"a {type(returned).__name__}"
    if returned and not set(map(id, returned)) <= set(map(id, messages)):
        return "objects that are not messages of its batch"
    return None


def all_undelivered(messages: list[Message], returned: object) -> object:
    """A handler's answer, completed with the messages that it marked and did not return.

    A wrong answer stays as it is, for the sender to report.
    """
    returned = as_list(returned)
    if find_bug(messages, returned):
        return returned
    if not returned:
        return marked(messages)
    assert isinstance(returned, list)
    named = set(returned)
    return [message for message in messages if message in named or message.verdict]


def clear_marks(messages: list[Message]) -> None:
    """Forget the marks of an earlier call, for a wrapper that tries the messages again itself."""
    for message in [message for message in messages if message._history is not None]:
        history_of(message).verdict = None


def marked(messages: list[Message]) -> list[Message]:
    """Return the messages that have a mark, such as `fail` or `reject`, from the current call."""
    return [m for m in messages if m._history is not None and m._history.verdict]


def describe(error: BaseException) -> str:
    """Return the error's type and text, as in the last line of a traceback."""
    return "".join(traceback.format_exception_only(error)).strip()
