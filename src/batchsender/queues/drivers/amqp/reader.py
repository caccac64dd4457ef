"""Takes messages from the broker, many to a round trip, and holds them until they are settled.

It asks with `basic.get`, since a consumer would be sent messages that its worker cannot start yet.
"""

import asyncio
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf
from typing import Any

from pamqp import commands, frame
from pamqp.body import ContentBody

from ...._core.errors import DestinationError
from ...._core.handler import describe
from ....handlers.rabbitmq.connection import BrokerConnection
from ....handlers.rabbitmq.declaring import declare_queue
from ...envelope import Envelope
from .layout import read


@dataclass(slots=True)
class AmqpReceipt:
    reader: "Reader"
    tag: int
    is_redelivered: bool
    is_counted_by_the_broker: bool = False  # which may drop it at a delivery limit

    @property
    def is_held(self) -> bool:
        return self.tag in self.reader.deadlines


@dataclass(slots=True)
class _Request:
    unanswered: int
    deadline: float
    backlog: int = 0  # of its queue, at the last answer
    envelopes: list[Envelope] = field(default_factory=list)
    complete: asyncio.Event = field(default_factory=asyncio.Event)


class Reader:
    """An aiormq channel. As `ConfirmChannel` does, it stands in for the queue of incoming frames.

    RabbitMQ leaves a message with a channel until that closes, so it is the reader that ends a
    lease, even one whose caller was cancelled and never saw it.
    """

    def __init__(self, link: "ReadingLink", channel: Any, socket: asyncio.WriteTransport) -> None:
        self._link = link
        self._number, self._socket, self._frames = channel.number, socket, channel.frames
        self.get, self.task_done = self._frames.get, self._frames.task_done
        channel.frames = self
        channel.closing.add_done_callback(self._closed)
        self.why_closed: str | None = None
        self.deadlines: dict[int, float] = {}  # of each message that is held, by its tag
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._requests: deque[_Request] = deque()
        self._backlog: dict[str, int] = {}  # as the broker last said, by queue
        self._arriving: Any = None
        self._parts: list[bytes] = []  # its content header, then its body
        self._missing_bytes = 0

    async def take(self, queue: str, count: int, seconds: float) -> list[Envelope]:
        """Up to `count`. A queue that is empty costs one question."""
        get = frame.marshal(commands.Basic.Get(queue=queue), self._number)
        taken: list[Envelope] = []
        asked = min(count, self._backlog.get(queue) or 1)
        while asked:
            request = await self._ask(get * asked, asked, seconds)
            taken += request.envelopes
            self._backlog[queue] = request.backlog
            asked = min(count - len(taken), request.backlog)
        return taken

    def hold(self, tags: Iterable[int], seconds: float) -> None:
        """For at least that long from now."""
        deadline = self._loop.time() + seconds
        for tag in tags:
            self.deadlines[tag] = max(self.deadlines[tag], deadline)

    async def acknowledge(self, tags: Iterable[int]) -> None:
        acks = self._let_go(tags, commands.Basic.Ack())
        # An ack has no answer. That to a harmless request behind it shows that it has arrived.
        await self._ask(acks + frame.marshal(commands.Basic.Qos(), self._number), 1, 0)

    def _let_go(self, tags: Iterable[int], method: Any) -> bytes:
        frames = []
        for method.delivery_tag in tags:
            if self.deadlines.pop(method.delivery_tag, None) is not None:
                frames.append(frame.marshal(method, self._number))
        return b"".join(frames)

    async def _ask(self, frames: bytes, answers: int, seconds: float) -> _Request:
        request = _Request(answers, self._loop.time() + seconds)
        if self.why_closed is None:
            # Straight to the socket, so that no cancellation can part a request from its note.
            self._requests.append(request)
            self._socket.write(frames)
            self._link.calls_in_progress += 1
            try:
                await request.complete.wait()
            except asyncio.CancelledError:  # This is how a timeout arrives.
                self._link.note_failure()
                raise
            finally:
                self._link.calls_in_progress -= 1
        if self.why_closed is not None:
            self._link.note_failure()
            raise DestinationError(self.why_closed)
        return request

    # Leases that run out.

    def _wake_by(self, deadline: float) -> None:
        if deadline < (self._timer.when() if self._timer else inf):
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(deadline, self._give_back_the_overdue)

    def _give_back_the_overdue(self) -> None:
        now, self._timer = self._loop.time(), None
        if overdue := [tag for tag, deadline in self.deadlines.items() if deadline <= now]:
            self._socket.write(self._let_go(overdue, commands.Basic.Nack(requeue=True)))
        self._wake_by(min(self.deadlines.values(), default=inf))

    # What the broker says.

    async def put(self, item: tuple[int, object]) -> None:
        match item[1]:
            case ContentBody(value=data):
                if self._parts:
                    self._missing_bytes -= len(data)
                else:
                    self._missing_bytes, data = int.from_bytes(data[4:12]), data[12:]
                self._parts.append(data)
                if not self._missing_bytes:
                    self._arrived()
            case commands.Basic.GetOk():
                self._arriving = item[1]
            case commands.Basic.GetEmpty() | commands.Basic.QosOk():
                self._answered(0)
            case other:
                if isinstance(other, commands.Channel.Close):
                    self._end(f"RabbitMQ closed the channel: {other.reply_text}")
                await self._frames.put(item)

    def _arrived(self) -> None:
        (properties, *body), self._parts = self._parts, []
        if self.why_closed is None:
            request = self._requests[0]
            receipt = AmqpReceipt(self, self._arriving.delivery_tag, self._arriving.redelivered)
            request.envelopes.append(read(properties, b"".join(body), receipt))
            self.deadlines[receipt.tag] = request.deadline
            self._wake_by(request.deadline)
            self._answered(self._arriving.message_count)

    def _answered(self, backlog: int) -> None:
        if self.why_closed is None:
            request = self._requests[0]
            request.unanswered, request.backlog = request.unanswered - 1, backlog
            if not request.unanswered:
                self._requests.popleft().complete.set()

    def _closed(self, closing: asyncio.Future[None]) -> None:
        error = None if closing.cancelled() else closing.exception()
        self._end("the connection to RabbitMQ was lost" + (f": {describe(error)}" if error else ""))

    def _end(self, why: str) -> None:
        self.why_closed = self.why_closed or why
        self.deadlines.clear()
        if self._timer:
            self._timer.cancel()
        while self._requests:
            self._requests.pop().complete.set()


class ReadingLink(BrokerConnection):
    """It never publishes, so a broker that is short of memory still lets it drain the queues."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._readers: dict[str, Reader] = {}
        self._opening = asyncio.Lock()

    @property
    def is_in_use(self) -> bool:
        return super().is_in_use or any(reader.deadlines for reader in self._readers.values())

    async def reader(self, *queues: str) -> Reader:
        """One for these queues alone, so that an error ends no other's leases."""
        async with self._opening:
            reader = self._readers.get(queues[0])
            if reader is None or reader.why_closed:
                self.declared.difference_update(queues)  # someone may have deleted one
                for queue in queues:
                    await declare_queue(self, queue)
                reader = self._readers[queues[0]] = await self.new_reader()
            return reader

    async def new_reader(self) -> Reader:
        assert self._socket.transport is not None
        return Reader(self, await self._open_channel(), self._socket.transport)
