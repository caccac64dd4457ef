"""What the sender asks of anything that receives batches, and how it reads the answer."""

import sys
import traceback
from collections.abc import Iterable
from typing import Literal, Protocol

import msgspec

from .codec import Codec
from .errors import DestinationError
from .message import History, Message, Verdict, newest_history

NO_LIMIT = sys.maxsize


class MessageHandler(Protocol):
    """A destination. Subclass it and write `send_batch`; the rest has defaults.

    A handler never retries and never buffers: the sender does both.
    """

    max_batch_messages: int = NO_LIMIT
    max_batch_bytes: int = NO_LIMIT
    #: By default `max_batch_bytes`. If it is more, a message that large travels alone.
    max_message_bytes: int = NO_LIMIT

    #: Encodes each payload in `enqueue`. With None, payloads arrive by reference.
    codec: Codec | None = None

    #: What an ordered channel must do about the messages of one key within a batch:
    #: nothing ("kept"), send again all that follow a failed one ("resend_after_failure"),
    #: or never put two in a batch ("one_per_key").
    ordering: Literal["kept", "resend_after_failure", "one_per_key"] = "kept"

    def check(self, message: Message) -> None:
        """Raise InvalidMessage for one that could never be sent. Runs inside `enqueue`."""
        return

    async def open(self) -> None:
        """Runs in the background at start, and again before each batch until it succeeds."""
        return

    async def aclose(self) -> None:
        """Runs when the sender closes, whether or not `open` succeeded."""
        return

    def why_blocked(self) -> str | None:
        """For `health()`, from any thread: why the destination takes nothing, if it has said."""
        return None

    async def send_batch(self, messages: list[Message], channel: str) -> Iterable[Message]:
        """Send, and return the messages that failed. Raising fails them all."""
        ...


class Outcome(msgspec.Struct):
    """Where each message of one handler call ended up, in the batch's order."""

    sent: list[Message]
    failed: list[Message]
    rejected: list[Message]
    postponed: list[Message]  # or throttled
    error: BaseException | None = None


def read_outcome(
    messages: list[Message],
    returned: object,
    error: BaseException | None,
    unmarked_at: History | None = None,
) -> Outcome:
    """Sort a batch by what its handler returned or raised, and by the marks that it left.

    `unmarked_at` is a `newest_history()` at which none of them had one. It can save a search.
    """
    verdict: Verdict
    if error is not None:
        blamed = messages
        verdict = "deferred" if isinstance(error, DestinationError) else "failed"
        reason = describe(error)
    elif bug := _find_bug(messages, returned):
        blamed, verdict = messages, "rejected"
        reason = f"the handler returned {bug}; it must return a list of the messages that failed"
    else:
        assert isinstance(returned, list)
        blamed, verdict, reason = returned, "failed", "the handler returned it as failed"

    for message in blamed:
        if not (message._history and message._history.verdict):
            message._mark(verdict, reason)
    if unmarked_at is newest_history() or not [m for m in messages if m._history is not None]:
        return Outcome(messages, [], [], [])

    outcome = Outcome([], [], [], [], error)
    for message in messages:
        match message._history and message._history.verdict:
            case None:
                outcome.sent.append(message)
            case "rejected":
                outcome.rejected.append(message)
            case "postponed" | "throttled":
                outcome.postponed.append(message)
            case _:
                outcome.failed.append(message)
    return outcome


def _find_bug(messages: list[Message], returned: object) -> str | None:
    if not isinstance(returned, list):
        return "None" if returned is None else f"a {type(returned).__name__}"
    if returned and not set(map(id, returned)) <= set(map(id, messages)):
        return "objects that are not messages of its batch"
    return None


def describe(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()
