"""`on_failure` as a handler of letters. See `engine.failures` for what a letter is."""

from collections.abc import Callable, Iterable
from typing import cast

from ..binding import HandlerBinding
from ..handler import MessageHandler, describe, messages_in, read_outcome
from ..message import Message, history_of
from .adapters import check_function
from .tasks import as_async
from .wrapper import HandlerWrapper

OnFailure = MessageHandler | Callable[[list[Message]], object]


class LettersToAFunction(MessageHandler):
    """The function gets the original messages. It has taken those that it does not fail."""

    def __init__(self, function: Callable[[list[Message]], object]) -> None:
        check_function("on_failure", function)
        self._function = as_async(function)

    async def send_batch(self, messages: list[Message], channel: str) -> Iterable[Message]:
        letters = {letter.payload: letter for letter in messages}
        reasons = [original.last_error for original in letters]
        try:
            returned = set(messages_in(await self._function(list(letters))))
        finally:
            # The function's marks belong on the letters, so that each original keeps its reason.
            for (original, letter), reason in zip(letters.items(), reasons, strict=True):
                if original.verdict:
                    letter.mark_like(original)
                    original._mark(None, reason)
        return [each for original, each in letters.items() if each.verdict or original in returned]


class LettersToAHandler(HandlerWrapper):
    """The handler gets copies in its own encoding, and its marks are passed on to the letters."""

    def __init__(self, inner: MessageHandler) -> None:
        super().__init__(inner)
        self._binding = HandlerBinding(inner)
        self._encodes_headers = inner.codec is not None and inner.codec.carries_headers

    async def send_batch(self, messages: list[Message], channel: str) -> Iterable[Message]:
        letters = {}
        for letter in messages:
            copy = letter.payload.copy()
            history_of(copy).limiter = history_of(letter).limiter
            if self._encodes_headers and copy.format is None:  # The codec has yet to encode it.
                copy.headers = {
                    **(copy.headers or {}),
                    "batchsender-channel": copy.channel,
                    "batchsender-last-error": copy.last_error,
                }
            try:
                letters[self._binding.adopt(copy)] = letter
            except Exception as error:
                letter.reject(describe(error))
        if copies := list(letters):
            try:
                read_outcome(copies, await super().send_batch(copies, channel), None)
            finally:
                for copy, letter in letters.items():
                    if copy.verdict:
                        letter.mark_like(copy)
        return [letter for letter in messages if letter.verdict]


def as_letter_handler(on_failure: OnFailure) -> MessageHandler:
    if hasattr(on_failure, "send_batch"):
        return LettersToAHandler(cast(MessageHandler, on_failure))
    return LettersToAFunction(on_failure)
