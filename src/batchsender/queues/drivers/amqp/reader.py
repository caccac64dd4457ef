"""Takes messages from the broker, many to a round trip, and holds them until they are settled.

It asks with `basic.get`, since a consumer would be sent messages that its worker cannot start yet.
"""

import asyncio
import logging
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
from ...envelope import Envelope
from .layout import read

#: The most that are asked for before their sizes are known.
PAGE_MESSAGES = 32
#: A channel holds back its commands for a quorum queue once 32 are unconfirmed, and loses them if
#: it closes. The answer to a get follows the commands that were sent, and the channel then sends
#: the rest. So after two gets, every acknowledgement has arrived.
SAFE_ACKNOWLEDGEMENTS = 24
FLUSHING_GETS = 2
#: A timer that is this late shows that the event loop was blocked, and no renewal could run.
BLOCKED_SECONDS = 0.5

_logger = logging.getLogger("batchsender")


@dataclass(slots=True)
class AmqpReceipt:
    reader: "Reader"
    tag: int
    is_redelivered: bool
    is_counted_by_the_broker: bool = False  # which may drop it at a delivery limit
    has_priority: bool = False  # as an AMQP property

    @property
    def is_held(self) -> bool:
        return self.tag in self.reader.deadlines

    @property
    def is_newer_than_all_before(self) -> bool:
        return not (self.is_redelivered or self.has_priority)


@dataclass(slots=True)
class _Request:
    unanswered: int
    deadline: float
    backlog: int = 0  # of its queue, at the last answer
    envelopes: list[Envelope] = field(default_factory=list)
    complete: asyncio.Event = field(default_factory=asyncio.Event)


class Reader:
    """Owns an aiormq channel that reads one queue, and stands in for its queue of incoming frames.

    RabbitMQ leaves a message with a channel until that closes, so it is the reader that ends a
    lease, even one whose caller was cancelled and never saw it.
    """

    def __init__(
        self, link: "ReadingLink", queue: str, channel: Any, socket: asyncio.WriteTransport
    ) -> None:
        self.link = link
        self._queue = queue
        self._channel = channel
        self._get = frame.marshal(commands.Basic.Get(queue=queue), channel.number)
        # An ack has no answer. That to a harmless request behind it shows that the channel has it.
        self._ping = frame.marshal(commands.Basic.Qos(), channel.number)
        self._number, self._socket, self._frames = channel.number, socket, channel.frames
        self.get, self.task_done = self._frames.get, self._frames.task_done
        channel.frames = self
        channel.closing.add_done_callback(self._closed)
        self.why_closed: str | None = None
        self.deadlines: dict[int, float] = {}  # of each message that is held, by its tag
        self._loop = asyncio.get_running_loop()
        self.has_let_a_lease_lapse = False
        self._timer: asyncio.TimerHandle | None = None
        self._requests: deque[_Request] = deque()
        self.backlog = 0  # as the broker last said
        self._largest_body = 1  # of the last page
        #: How many were settled since the last get, and between it and the one before.
        self._settled = deque([0] * FLUSHING_GETS, maxlen=FLUSHING_GETS)
        self._arriving: Any = None
        self._parts: list[bytes] = []  # its content header, then its body
        self._missing_bytes = 0

    async def take(self, count: int, max_bytes: int, seconds: float) -> list[Envelope]:
        """Up to `count`, in pages, until their bodies have reached `max_bytes`."""
        taken: list[Envelope] = []
        while len(taken) < count and max_bytes > 0:
            page = await self.take_a_page(count - len(taken), max_bytes, seconds)
            taken += page
            max_bytes -= sum(len(each.body) for each in page)
            if not self.backlog:
                break
        return taken

    async def take_a_page(self, count: int, max_bytes: int, seconds: float) -> list[Envelope]:
        """As many as would fit if they were like the last. An empty queue costs one question."""
        asked = max(1, min(count, self.backlog, max_bytes // self._largest_body, PAGE_MESSAGES))
        self._settled.append(0)
        request = await self._ask(self._get * asked, asked, seconds)
        self.backlog = request.backlog
        self._largest_body = max([1, *(len(each.body) for each in request.envelopes)])
        return request.envelopes

    @property
    def may_hold_back_acknowledgements(self) -> bool:
        return sum(self._settled) > SAFE_ACKNOWLEDGEMENTS and not self.why_closed

    def end_after(self, tag: int, seconds: float) -> None:
        deadline = self.deadlines[tag] = self._loop.time() + seconds
        self._wake_by(deadline)

    def hold(self, tags: Iterable[int], seconds: float) -> None:
        """For at least that long from now."""
        deadline = self._loop.time() + seconds
        for tag in tags:
            self.deadlines[tag] = max(self.deadlines[tag], deadline)

    async def acknowledge(self, tags: Iterable[int]) -> None:
        await self._ask(self._let_go(tags, commands.Basic.Ack()), 1, 0)

    async def give_back_all(self) -> None:
        await self._ask(self._let_go(list(self.deadlines), commands.Basic.Nack(requeue=True)), 1, 0)

    def close(self) -> None:
        """The broker takes back whatever is held."""
        self._end("the channel was closed")
        self.link.close_channel(self._channel)

    def _let_go(self, tags: Iterable[int], method: Any) -> bytes:
        frames = []
        for method.delivery_tag in tags:
            if self.deadlines.pop(method.delivery_tag, None) is not None:
                frames.append(frame.marshal(method, self._number))
        self._settled[-1] += len(frames)
        return b"".join(frames) + self._ping

    async def _ask(self, frames: bytes, answers: int, seconds: float) -> _Request:
        request = _Request(answers, self._loop.time() + seconds)
        if self.why_closed is None:
            # Straight to the socket, so that no cancellation can part a request from its note.
            self._requests.append(request)
            self._socket.write(frames)
            self.link.calls_in_progress += 1
            try:
                await request.complete.wait()
            except asyncio.CancelledError:  # This is how a timeout arrives.
                self.link.note_failure()
                raise
            finally:
                self.link.calls_in_progress -= 1
        if self.why_closed is not None:
            self.link.note_failure()
            raise DestinationError(self.why_closed)
        return request

    # Leases that run out.

    def _wake_by(self, deadline: float) -> None:
        if deadline < (self._timer.when() if self._timer else inf):
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(deadline, self._give_back_the_overdue)

    def _give_back_the_overdue(self) -> None:
        assert self._timer is not None
        now = self._loop.time()
        was_blocked = now - self._timer.when() > BLOCKED_SECONDS
        self._timer = None
        if was_blocked:  # Nobody else has these messages yet, so their holder gets time to renew.
            self._wake_by(now + 4 * BLOCKED_SECONDS)
            return
        if overdue := [tag for tag, deadline in self.deadlines.items() if deadline <= now]:
            self.has_let_a_lease_lapse = True
            self._requests.append(_Request(1, now))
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
                    if "timed out" in str(other.reply_text):
                        _logger.warning(
                            "a lease on queue %r outlasted the broker's consumer_timeout, which "
                            "ended all of this worker's leases there; raise that setting",
                            self._queue,
                        )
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
        self.link.readers.discard(self)
        if self._timer:
            self._timer.cancel()
        while self._requests:
            self._requests.pop().complete.set()


class ReadingLink(BrokerConnection):
    """It never publishes, so a broker that is short of memory still lets it drain the queues."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.readers: set[Reader] = set()

    @property
    def is_in_use(self) -> bool:
        return super().is_in_use or any(reader.deadlines for reader in self.readers)

    async def new_reader(self, queue: str) -> Reader:
        assert self._socket.transport is not None
        reader = Reader(self, queue, await self._open_channel(), self._socket.transport)
        self.readers.add(reader)
        return reader

    def close_channel(self, channel: Any) -> None:
        self._in_background(channel.close())
