"""Calls the user's `read_reply`, and makes sure that it has a result for every message."""

import inspect
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable

from ... import BatchRefused, DestinationError, Message
from ...toolkit import clear_marks
from .reply import Reply

#: True if the item was stored. Otherwise False, or its message with a mark.
ItemResult = bool | Message
ReadReply = Callable[
    [Reply, list[Message]],
    Iterable[ItemResult] | Awaitable[Iterable[ItemResult]] | AsyncIterable[ItemResult],
]


async def mark_items(
    read_reply: ReadReply, reply: Reply, messages: list[Message], origin: str
) -> None:
    """Raises DestinationError, and leaves no mark, unless every message has a result.

    Results go by position. If one is missing, the others may belong to the wrong messages.
    """
    try:
        results = await _results_of(read_reply, reply, messages)
        if flaw := _find_flaw(results, messages):
            reason = f"{origin} answered {reply}, and read_reply {flaw}"
            raise DestinationError(reason, certain=False)
    except BaseException:
        clear_marks(messages)
        raise
    for message, result in zip(messages, results, strict=True):
        if result is False and message.verdict is None:
            message.fail(f"{origin} did not store this item")


async def _results_of(
    read_reply: ReadReply, reply: Reply, messages: list[Message]
) -> list[ItemResult]:
    try:
        results = read_reply(reply, list(messages))
        if isinstance(results, AsyncIterable):
            return [result async for result in results]
        return list(await results if inspect.isawaitable(results) else results)
    except (DestinationError, BatchRefused):  # These are meant for the sender.
        raise
    except Exception as error:  # Its text may quote the reply.
        raise DestinationError(
            f"read_reply gave no results for a {reply}: {type(error).__name__}", certain=False
        ) from None


def _find_flaw(results: list[ItemResult], messages: list[Message]) -> str | None:
    if len(results) != len(messages):
        return f"gave {len(results)} results for {len(messages)} messages; give one for each"
    for message, result in zip(messages, results, strict=True):
        if not (isinstance(result, bool) or (result is message and message.verdict)):
            return "gave a result that is not valid; give True, False or that message with a mark"
    return None
