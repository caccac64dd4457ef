"""A handler for tests: it records what it is sent, and fails when told to."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf
from typing import Any, Self

import anyio

from .._core.binding import check_handler
from .._core.blocking.sender import BlockingSender
from .._core.codec import Codec, decode
from .._core.errors import ConfigurationError
from .._core.handler import MessageHandler, clear_marks
from .._core.message import Message
from .._core.sender import QueueMessageSender
from .replacing import standing_in

_BORROWED = (
    "codec",
    "check",
    "ordering",
    "partitions_by_key",
    "max_batch_messages",
    "max_batch_bytes",
    "max_message_bytes",
    "messaging_system",
    "destination_name",
)


class FakeHandler(MessageHandler):
    """A handler for tests. It records what it is sent, and fails when told to.

    Calls to `raise_error` and `hang` queue up, and take effect in order.

    Args:
        delay: The seconds that each call takes.
        codec: Encodes each payload.
        like: A real handler to imitate. The fake has its codec and limits, and refuses the messages
            that it refuses. The real handler is never opened, and sends nothing.

    Raises:
        ConfigurationError: `like` is no handler, or comes with a `codec`.
    """

    def __init__(
        self, *, delay: float = 0, codec: Codec | None = None, like: MessageHandler | None = None
    ) -> None:
        self.delay = delay
        self.codec = codec
        if like is not None:
            self._become_like(like)
        #: Those that may have encoded what it gets.
        self._codecs = [self.codec]
        #: The payloads of every call, whatever its outcome.
        self.batches: list[list[Any]] = []
        #: The messages that it confirmed.
        self.messages: list[Message] = []
        self.is_open = False
        self._script: deque[tuple[Callable[[], Awaitable[None]], float]] = deque()
        self._failing: list[tuple[Any, float]] = []
        self._rejected: list[Any] = []
        self._hanging: list[anyio.Event] = []

    def _become_like(self, real: MessageHandler) -> None:
        check_handler(real)
        if self.codec is not None:
            raise ConfigurationError("like= brings that handler's codec; leave codec= out")
        for name in _BORROWED:
            setattr(self, name, getattr(real, name))

    @contextmanager
    def replacing(
        self, sender: QueueMessageSender | BlockingSender, real: MessageHandler | None = None
    ) -> Iterator[Self]:
        """Stand in for the sender's handler `real`, or for all its handlers, in a `with` block.

        The real handlers still encode and check each message, but are not opened or called.
        Messages that the block leaves pending come to the fake too.

        Raises:
            ConfigurationError: The sender has no such handler.
        """
        with standing_in(self, sender, real, self.recover) as replaced:
            self._codecs += [handler.codec for handler in replaced]
            yield self

    @property
    def values(self) -> list[Any]:
        """Like `payloads`, but what a built-in codec has encoded is decoded again."""
        return list(map(_value_of, self.messages))

    @property
    def payloads(self) -> list[Any]:
        """The payloads of the messages that it confirmed."""
        return [message.payload for message in self.messages]

    def fail(self, *payloads: Any, times: int | None = 1) -> None:
        """Fail the messages with these payloads `times` times, or with None until `recover()`."""
        self._failing += [(payload, inf if times is None else times) for payload in payloads]

    def reject(self, *payloads: Any) -> None:
        """Reject the messages with these payloads, so that they are given up."""
        self._rejected += payloads

    def raise_error(self, error: BaseException | None = None, *, times: int | None = 1) -> None:
        """Raise `error` from the next `times` calls, or with None until `recover()`.

        The default error is a `ConnectionError`, as in an outage.
        """

        async def throw() -> None:
            raise (error or ConnectionError("FakeHandler is down")).with_traceback(None)

        self._script.append((throw, inf if times is None else times))

    def hang(self, *, times: int | None = 1) -> None:
        """Make the next `times` calls wait until they are cancelled, or until `recover()`."""

        async def wait() -> None:
            self._hanging.append(anyio.Event())
            await self._hanging[-1].wait()

        self._script.append((wait, inf if times is None else times))

    def recover(self) -> None:
        """Forget every instruction, and let the calls that hang go on."""
        self._script.clear()
        self._failing.clear()
        self._rejected.clear()
        while self._hanging:
            self._hanging.pop(0).set()

    async def open(self) -> None:
        self.is_open = True

    async def aclose(self) -> None:
        self.is_open = False

    async def send_batch(self, messages: list[Message], channel: str) -> list[Message]:
        clear_marks(messages)
        self.batches.append([message.payload for message in messages])
        while self._script and self._script[0][1] <= 0:
            self._script.popleft()
        fault = None
        if self._script:
            fault, times = self._script[0]
            self._script[0] = (fault, times - 1)
        if self.delay:
            await anyio.sleep(self.delay)
        if fault is not None:
            await fault()

        failed = []
        for message in messages:
            if any(self._has(message, payload) for payload in self._rejected):
                failed.append(message.reject("FakeHandler rejected it"))
            elif self._use_up_a_failure(message):
                failed.append(message.fail("FakeHandler failed it"))
            else:
                self.messages.append(message)
        return failed

    def _use_up_a_failure(self, message: Message) -> bool:
        for position, (failing, times) in enumerate(self._failing):
            if times > 0 and self._has(message, failing):
                self._failing[position] = (failing, times - 1)
                return True
        return False

    def _has(self, message: Message, payload: Any) -> bool:
        """A script names a payload as it was enqueued, or as its bytes."""
        if message.payload == payload or _value_of(message) == payload:
            return True
        for codec in filter(None, self._codecs):
            with suppress(Exception):  # The payload may be meant for another channel's codec.
                if codec.encode(payload, message.headers)[0] == message.payload:
                    return True
        return False


def _value_of(message: Message) -> Any:
    with suppress(ValueError):  # A codec of the user's own has made something else of it.
        if message.format is not None:
            return decode(message.payload, message.format)
    return message.payload
