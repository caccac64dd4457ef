"""Every error that the library raises."""

from collections.abc import Iterator
from contextlib import contextmanager

from .message import Message, checked_retry_after


class BatchSenderError(Exception):
    """The base class of the library's errors."""

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:  # Tracebacks and logs should show the public name.
            cls.__module__ = "batchsender"


class ConfigurationError(BatchSenderError, ValueError):
    """A setting, a handler or a handler's option is wrong."""


class InvalidMessage(BatchSenderError, ValueError):
    """The message was not accepted, and offering it again cannot help."""


class MessageTooLarge(InvalidMessage):
    """The message exceeds a size limit of its handler, or could never fit in the buffer."""


class EncodeError(InvalidMessage):
    """The payload or the headers cannot be put in the form that the destination needs."""


class BufferFull(BatchSenderError):
    """The message was not accepted because there is no room for it now."""


class SpoolError(BatchSenderError):
    """The spool's file cannot be used now. The file is intact, and the message was not accepted."""


class DiskFull(SpoolError, BufferFull):
    """The disk that holds the spool has no room."""


class NoHandler(BatchSenderError):
    """The message was not accepted because its channel has no handler."""


class SenderClosed(BatchSenderError):
    """The message was not accepted because the sender is closing or closed."""


class WouldDeadlock(BatchSenderError):
    """The call would wait for something that cannot happen while it waits."""


class DestinationError(BatchSenderError, OSError):
    """Raise this from a handler when the destination is at fault, and no message is.

    The whole batch is retried, and the failure never counts toward `stuck_after`.

    Args:
        retry_after: The destination gets no call, on any channel, for this many seconds.
        certain: Pass False for an answer that a bad message can also cause, such as HTTP 500. A
            sender then probes to find the cause, and a worker uses no try.
    """

    def __init__(
        self, *args: object, retry_after: float | None = None, certain: bool = True
    ) -> None:
        super().__init__(*args)
        self.retry_after = checked_retry_after(retry_after)
        self.certain = certain


class BatchRefused(BatchSenderError):
    """Raise this from a handler when the destination refuses a batch for an unnamed bad message.

    The destination must have stored nothing. The batch is bisected to find the message, which uses
    no attempt. A message that is refused alone, repeatedly, while others are accepted, is given up.
    """


class BatchTooLarge(BatchRefused):
    """Raise this from a handler when the destination refuses a batch for its size.

    The batch is bisected, as for `BatchRefused`, and later batches are smaller too.
    """


class DeliveryFailed(BatchSenderError):
    """The message of a `send()` call was given up. The attribute `message` holds it."""

    def __init__(self, message: Message) -> None:
        super().__init__(message)
        self.message = message

    def __str__(self) -> str:
        return f"a message for {self.message.channel!r} was given up: {self.message.last_error}"


class DeliveryStalled(BatchSenderError):
    """A wait with no timeout has ended, because every message that it waits for keeps failing.

    Nothing was given up. The sender goes on trying, and a close hands back what is left.
    """


class UndeliveredError(BatchSenderError):
    """The sender closed with messages unsent, and no `on_failure` took them.

    The attribute `messages` holds them.
    """

    def __init__(self, messages: list[Message]) -> None:
        super().__init__(messages)
        self.messages = messages

    def __repr__(self) -> str:
        return f"UndeliveredError(<{len(self.messages)} messages>)"

    def __str__(self) -> str:
        return (
            f"{len(self.messages)} message(s) were unsent when the sender closed; "
            "take them from this error's .messages, or give the sender a working on_failure "
            f"(the first says: {self.messages[0].last_error})"
        )


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of an optional library, so that an error names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is missing; install batchsender with its {extra!r} extra: "
            f"batchsender[{extra}]",
            name=error.name,
        ) from error
