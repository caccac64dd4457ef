"""What a handler may tell the worker about a message before it is handled. Jobs use this."""

from abc import ABC, abstractmethod

import msgspec

from ..._core.handler import MessageHandler
from ..._core.message import Message
from ..._core.runtime.wrapper import HandlerWrapper
from ..._core.settings import RetryPolicy
from ..envelope import Envelope
from .job_counts import JobCounts


class Advice(msgspec.Struct, frozen=True):
    #: Messages of one kind, such as the calls of one job, are paused together in an outage.
    kind: str | None = None
    #: None leaves it to the worker's settings.
    tries: int | None = None
    retry: RetryPolicy | None = None
    #: For work in a thread, which nothing can interrupt. Past this, the worker logs a warning.
    thread_timeout: float | None = None
    #: It is for `send_blocking`.
    is_blocking: bool = False


NO_ADVICE = Advice()


class Advisor(ABC):
    """A second base class for a handler that knows more about its messages than the worker does."""

    #: For the worker's `stats()`, by the kind of message.
    counts: JobCounts

    @abstractmethod
    def advise(self, envelope: Envelope) -> Advice: ...

    @abstractmethod
    def send_blocking(self, message: Message) -> list[Message]:
        """As `send_batch`, in a thread that goes straight on to the next such message."""

    @abstractmethod
    async def before_set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        """It may reword their `last_error`. After a QueueError it is called again."""


def innermost(handler: MessageHandler) -> MessageHandler:
    while isinstance(handler, HandlerWrapper):
        handler = handler.inner
    return handler
