"""What a handler may tell the worker about a message before it is handled. Jobs use this."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ..._core.handler import MessageHandler
from ..._core.runtime.wrapper import HandlerWrapper
from ..envelope import Envelope


class Advice(NamedTuple):
    #: Messages of one kind, such as the calls of one job, are paused together in an outage.
    kind: str | None = None
    #: None leaves it to the worker's settings.
    tries: int | None = None


NO_ADVICE = Advice()


class Advisor(ABC):
    """A second base class for a handler that knows more about its messages than the worker does."""

    @abstractmethod
    def advise(self, envelope: Envelope) -> Advice: ...

    @abstractmethod
    async def before_set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        """It may reword their `last_error`. After a QueueError it is called again."""


def innermost(handler: MessageHandler) -> MessageHandler:
    while isinstance(handler, HandlerWrapper):
        handler = handler.inner
    return handler
