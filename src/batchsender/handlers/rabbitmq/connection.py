"""One connection to the broker, with a pool of AMQP channels. It is replaced, never repaired."""

import asyncio
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from ssl import SSLContext
from typing import Any

import aiormq
from aiormq.connection import TCPTransportFactory, TLSTransportFactory, TransportFactory
from yarl import URL

from ... import DestinationError
from ...toolkit import describe
from .address import node_of
from .wire import BlockWatch, ConfirmChannel

GOODBYE_SECONDS = 0.5
#: A connection is replaced when this long has passed since a failure, with no success in between.
FAILING_SECONDS = 3
UNUSED_CHECK_SECONDS = 0.25

_HEADER_FRAME, _BODY_FRAME = b"\x02", b"\x03"


class Socket(TransportFactory):
    """Owns the transport under aiormq's connection, so that we can write to it and abort it.

    aiormq's own close waits minutes for a broker that is stalled. The socket also passes content
    headers off as bodies, which aiormq does not decode. It would drop the connection for a binary
    correlation id, each time that message came.
    """

    transport: asyncio.WriteTransport | None = None

    async def create(
        self, url: URL, **options: Any
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        factory = TLSTransportFactory() if url.scheme == "amqps" else TCPTransportFactory()
        reader, writer = await factory.create(url, **options)
        self.transport = writer.transport
        read_exactly = reader.readexactly

        async def read_in_disguise(n: int) -> bytes:
            data = await read_exactly(n)  # A frame's type is read by itself.
            return _BODY_FRAME if data == _HEADER_FRAME else data

        reader.readexactly = read_in_disguise  # type: ignore[method-assign]
        return reader, writer


class BrokerConnection:
    """Owns one connection, its idle channels, and the tasks that open and close them."""

    def __init__(self, url: URL, ssl_context: SSLContext | None, connect_seconds: float) -> None:
        self.node = node_of(url)
        self._socket = Socket()
        self._amqp: Any = aiormq.Connection(
            url, context=ssl_context, transport_factory=self._socket
        )
        self._block = BlockWatch(self._amqp)
        self.has_connected = False
        self._idle: list[ConfirmChannel] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_stalled = False
        self._failing_since: float | None = None
        #: Whether new work is to go to another connection.
        self.is_retired = False
        #: How many callers are waiting for the broker's answer.
        self.calls_in_progress = 0
        #: The exchanges and queues that are known to exist.
        self.declared: set[str] = set()
        #: Held from the making of a quorum queue until the broker has saved it.
        self.making_a_queue = asyncio.Lock()
        # It connects in a task of its own, so that all callers share one attempt.
        self._connecting = self._in_background(self._connect(connect_seconds))

    async def _connect(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                await self._amqp.connect()
            self.has_connected = True
        except TimeoutError:
            raise TimeoutError(f"not connected within {seconds} s") from None
        except StopAsyncIteration:  # This is how aiormq reports the end of the stream.
            raise ConnectionError(
                "the connection was closed with no answer, as by a proxy whose broker is down"
            ) from None
        except Exception as error:
            # aiormq drops the broker's reason, and says only which answer it had expected.
            if "Connection.OpenOk" not in str(error):
                raise
            raise ConnectionError(
                f"the broker refused the virtual host {self._amqp.vhost!r}; check that it exists, "
                "that the user has permissions in it, and its limit on connections"
            ) from None
        finally:
            if not self.has_connected:
                self.abort()

    @property
    def is_broken(self) -> bool:
        if not self.has_connected:
            return self._connecting.done()
        return self._is_stalled or not self._amqp.is_opened

    @property
    def brings_only_errors(self) -> bool:
        """A node that was cut off or has been replaced may stay connected, and refuse everything.

        A blocked connection is kept, since a new one would only publish more duplicates.
        """
        return (
            self._failing_since is not None
            and time.monotonic() - self._failing_since >= FAILING_SECONDS
            and self.why_blocked is None
        )

    @property
    def takes_new_work(self) -> bool:
        return not (self.is_broken or self.is_retired or self.brings_only_errors)

    def blame(self, error: Exception) -> DestinationError:
        """The error as one for which no message is at fault."""
        return DestinationError(f"RabbitMQ at {self.node}: {describe(error)}")

    @contextmanager
    def blaming_the_broker(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self.blame(error) from None

    def note_failure(self) -> None:
        if self._failing_since is None:
            self._failing_since = time.monotonic()

    def note_success(self) -> None:
        """Only real work counts. A node that takes no message may still answer a declaration."""
        self._failing_since = None

    @property
    def is_in_use(self) -> bool:
        return self.calls_in_progress > 0

    @property
    def why_blocked(self) -> str | None:
        return None if self.is_broken else self._block.reason

    async def ready(self) -> None:
        """Wait until connected, and while the broker blocks publishers.

        To publish into a blocked connection would add a duplicate for each timeout.
        """
        if self.has_connected and self._block.reason is None:
            return
        await asyncio.shield(self._connecting)
        # aiormq fails its own tasks when the connection is lost, which ends this wait.
        await self._amqp.create_task(self._amqp.ready())

    def borrow_channel(self) -> "ChannelLoan":
        """Lend a channel to one batch, so that its closing or its returns affect no other."""
        return ChannelLoan(self)

    async def take_channel(self) -> ConfirmChannel:
        while self._idle:
            if not (idle := self._idle.pop()).channel.is_closed:
                return idle
        assert self._socket.transport is not None
        return ConfirmChannel(await self._open_channel(), self._socket.transport)

    def give_back(self, channel: ConfirmChannel, *, failed: bool) -> None:
        self._idle.append(channel)
        if failed:
            self.note_failure()
            # Close the channel, or its late answers would be read as the next batch's. Close the
            # idle ones too, so that the next batch opens one and learns if the broker answers.
            while self._idle:
                self._in_background(self._idle.pop().channel.close())

    async def _open_channel(self) -> Any:
        self.calls_in_progress += 1
        try:
            return await asyncio.shield(self._in_background(self._amqp.channel()))
        except asyncio.CancelledError:
            # No answer in time means that the connection has stalled, unless the broker is blocking
            # publishers. To replace a blocked connection would only publish more duplicates.
            if self.why_blocked is None:
                self._is_stalled = True
            raise
        except Exception:
            self.note_failure()
            raise
        finally:
            self.calls_in_progress -= 1

    async def close_when_unused(self) -> None:
        """To close under a batch or a lease that may still succeed would make duplicates."""
        while self.is_in_use and not self.is_broken:
            await asyncio.sleep(UNUSED_CHECK_SECONDS)
        await self.aclose()

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        try:
            if self.has_connected:
                goodbye = self._amqp.close(ConnectionError("the connection was closed"))
                await asyncio.wait([self._in_background(goodbye)], timeout=GOODBYE_SECONDS)
        finally:
            self.abort()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=GOODBYE_SECONDS)

    def abort(self) -> None:
        if self._socket.transport is not None:
            self._socket.transport.abort()

    def _in_background(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        def forget(task: asyncio.Task[Any]) -> None:
            self._tasks.remove(task)
            if not task.cancelled():
                task.exception()  # It shows as a broken connection, so asyncio need not log it.

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(forget)
        return task


class ChannelLoan:
    """Owns a channel for the length of an `async with` block.

    Every batch takes one, and `asynccontextmanager` would add a generator to each.
    """

    def __init__(self, connection: BrokerConnection) -> None:
        self._connection = connection

    async def __aenter__(self) -> ConfirmChannel:
        self._channel = await self._connection.take_channel()
        self._connection.calls_in_progress += 1
        return self._channel

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._connection.calls_in_progress -= 1
        self._connection.give_back(self._channel, failed=error_type is not None)
