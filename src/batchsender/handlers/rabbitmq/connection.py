"""One connection to the broker, with a pool of AMQP channels. It is replaced, never repaired."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from ssl import SSLContext
from typing import Any

import aio_pika
from aiormq.connection import TCPTransportFactory, TLSTransportFactory, TransportFactory
from aiormq.exceptions import ChannelPreconditionFailed
from yarl import URL

from .wire import BlockWatch, ConfirmChannel

CONNECT_SECONDS = 10
GOODBYE_SECONDS = 0.5


class Socket(TransportFactory):
    """Owns the transport under aiormq's connection, so that we can write to it and abort it.

    aiormq's own close waits minutes for a broker that is stalled.
    """

    transport: asyncio.WriteTransport | None = None

    async def create(
        self, url: URL, **options: Any
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        factory = TLSTransportFactory() if url.scheme == "amqps" else TCPTransportFactory()
        reader, writer = await factory.create(url, **options)
        self.transport = writer.transport
        return reader, writer


class BrokerConnection:
    """Owns one connection, its idle channels, and the tasks that open and close them."""

    _socket_type = Socket

    def __init__(self, url: URL, ssl_context: SSLContext | None) -> None:
        self._socket = self._socket_type()
        self._aio_pika = aio_pika.Connection(url, ssl_context=ssl_context)
        self._aio_pika.kwargs["transport_factory"] = self._socket
        self._amqp: Any = None  # This is the aiormq connection under aio-pika's.
        self._block: BlockWatch | None = None
        self._idle: list[ConfirmChannel] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_stalled = False
        #: The exchanges and queues that are known to exist.
        self.declared: set[str] = set()
        # It connects in a task of its own, so that all callers share one attempt.
        self._connecting = self._in_background(self._connect())

    async def _connect(self) -> None:
        async with asyncio.timeout(CONNECT_SECONDS):
            await self._aio_pika.connect()
        assert self._aio_pika.transport is not None
        self._amqp = self._aio_pika.transport.connection
        self._block = BlockWatch(self._amqp)

    @property
    def is_broken(self) -> bool:
        if not self._connecting.done():
            return False
        return self._amqp is None or not self._amqp.is_opened or self._is_stalled

    @property
    def why_blocked(self) -> str | None:
        return self._block.reason if self._block and not self.is_broken else None

    async def ready(self) -> None:
        """Wait until connected, and while the broker blocks publishers.

        To publish into a blocked connection would add a duplicate for each timeout.
        """
        if self._block is not None and self._block.reason is None:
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
            # Close the channel, or its late answers would be read as the next batch's. Close the
            # idle ones too, so that the next batch opens one and learns if the broker answers.
            while self._idle:
                self._in_background(self._idle.pop().channel.close())

    async def _open_channel(self) -> Any:
        try:
            return await asyncio.shield(self._in_background(self._amqp.channel()))
        except asyncio.CancelledError:
            # No answer in time means that the connection has stalled, unless the broker is blocking
            # publishers. To replace a blocked connection would only publish more duplicates.
            if self.why_blocked is None:
                self._is_stalled = True
            raise

    async def declare(self, exchange: str, queue: str) -> None:
        """Make the exchange or, for the default exchange, the queue."""
        name = exchange or queue
        if name in self.declared:
            return
        # The broker refuses to declare what exists with other arguments, such as a quorum queue.
        with suppress(ChannelPreconditionFailed):
            async with self.borrow_channel() as borrowed:
                if exchange:
                    await borrowed.channel.exchange_declare(
                        exchange, exchange_type="topic", durable=True
                    )
                else:
                    await borrowed.channel.queue_declare(queue, durable=True)
        self.declared.add(name)

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        try:
            await asyncio.wait(
                [self._in_background(self._aio_pika.close())], timeout=GOODBYE_SECONDS
            )
        finally:
            if self._socket.transport is not None:
                self._socket.transport.abort()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=GOODBYE_SECONDS)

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
        return self._channel

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._connection.give_back(self._channel, failed=error_type is not None)
