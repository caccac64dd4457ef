"""Learns that a sender has closed, which `atexit` cannot be trusted to tell.

Uvicorn ends a worker by a signal as soon as it has drained, Celery ends one by `os._exit()`, and a
BlockingSender drains in an exit hook that runs after ours.
"""

from collections.abc import Callable

from .._core.blocking import BlockingSender
from .._core.message import Message
from .._core.sender import QueueMessageSender


def call_after_each_close(sender: object, callback: Callable[[], None]) -> None:
    """Replaces any earlier callback. The close does not return before it has run."""
    if isinstance(sender, QueueMessageSender):

        async def aclose(timeout: float | None) -> list[Message]:
            try:
                return await type(sender)._close(sender, timeout)
            finally:
                callback()

        sender._close = aclose  # type: ignore[method-assign]
    elif isinstance(sender, BlockingSender):

        def close(timeout: float | None) -> list[Message]:
            try:
                return type(sender)._close(sender, timeout)
            finally:
                callback()

        sender._close = close  # type: ignore[method-assign]
