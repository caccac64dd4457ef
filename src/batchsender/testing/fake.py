"""A handler for tests: it records what it is sent, and fails when told to."""

from collections import deque
from collections.abc import Awaitable, Callable
from math import inf
from typing import Any

import anyio

from .._core.codec import Codec
from .._core.handler import MessageHandler, clear_marks
from .._core.message import Message


class FakeHandler(MessageHandler):
    """Each call takes `delay` seconds. Calls to `raise_error` and `hang` queue up, in order."""

    def __init__(self, *, delay: float = 0, codec: Codec | None = None) -> None:
        self.delay = delay
        self.codec = codec
        #: The payloads of every call, whatever its outcome.
        self.batches: list[list[Any]] = []
        #: The messages that it confirmed.
        self.messages: list[Message] = []
        self.is_open = False
        self._script: deque[tuple[Callable[[], Awaitable[None]], float]] = deque()
        self._failing: list[tuple[Any, float]] = []
        self._rejected: list[Any] = []
        self._hanging: list[anyio.Event] = []

    @property
    def payloads(self) -> list[Any]:
        """The payloads of the messages that it confirmed."""
        return [message.payload for message in self.messages]

    def fail(self, *payloads: Any, times: int | None = 1) -> None:
        """Return each of these as failed, that many times; with None, until `recover()`."""
        self._failing += [(payload, inf if times is None else times) for payload in payloads]

    def reject(self, *payloads: Any) -> None:
        """Have each of these given up."""
        self._rejected += payloads

    def raise_error(self, error: BaseException | None = None, *, times: int | None = 1) -> None:
        """Raise from that many calls; by default a ConnectionError, as in an outage."""

        async def throw() -> None:
            raise (error or ConnectionError("FakeHandler is down")).with_traceback(None)

        self._script.append((throw, inf if times is None else times))

    def hang(self, *, times: int | None = 1) -> None:
        """Make that many calls wait until they are cancelled, or go on after `recover()`."""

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
            if message.payload in self._rejected:
                failed.append(message.reject("FakeHandler rejected it"))
            elif self._use_up_a_failure(message.payload):
                failed.append(message.fail("FakeHandler failed it"))
            else:
                self.messages.append(message)
        return failed

    def _use_up_a_failure(self, payload: Any) -> bool:
        for position, (failing, times) in enumerate(self._failing):
            if times > 0 and failing == payload:
                self._failing[position] = (failing, times - 1)
                return True
        return False
