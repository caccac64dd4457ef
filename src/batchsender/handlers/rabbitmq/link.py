"""One connection to the broker, with a pool of AMQP channels. It is replaced, never repaired."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from ssl import SSLContext
from typing import Any

import aio_pika
from aiormq.connection import TCPTransportFactory, TLSTransportFactory, TransportFactory
from aiormq.exceptions import ChannelPreconditionFailed
from yarl import URL

from .wire import BlockWatch, Publisher

CONNECT_SECONDS = 10
GOODBYE_SECONDS = 0.5


class Socket(TransportFactory):
    """Keeps hold of the socket: aiormq's own close waits minutes for a broker that is stalled."""

    transport: asyncio.WriteTransport | None = None

    async def create(
        self, url: URL, **options: Any
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        factory = TLSTransportFactory() if url.scheme == "amqps" else TCPTransportFactory()
        reader, writer = await factory.create(url, **options)
        self.transport = writer.transport
        return reader, writer


class Link:
    _socket_type = Socket

    def __init__(self, url: URL, ssl_context: SSLContext | None) -> None:
        self._socket = self._socket_type()
        self._connection = aio_pika.Connection(url, ssl_context=ssl_context)
        self._connection.kwargs["transport_factory"] = self._socket
        self._amqp: Any = None  # the aiormq connection under aio-pika's
        self._block: BlockWatch | None = None
        self._idle: list[Publisher] = []
        self._chores: set[asyncio.Task[Any]] = set()
        self._is_stalled = False
        self.declared: set[str] = set()
        # A task of its own, so that all who need the link share one attempt.
        self._connecting = self._in_background(self._connect())

    async def _connect(self) -> None:
        async with asyncio.timeout(CONNECT_SECONDS):
            await self._connection.connect()
        assert self._connection.transport is not None
        self._amqp = self._connection.transport.connection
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
        await asyncio.shield(self._connecting)
        await self._amqp.create_task(self._amqp.ready())  # its own tasks fail when it is lost

    @asynccontextmanager
    async def publisher(self) -> AsyncIterator[Publisher]:
        """A channel for one batch alone, so that its closing or its returns affect no other."""
        self._idle = [publisher for publisher in self._idle if not publisher.channel.is_closed]
        publisher = self._idle.pop() if self._idle else Publisher(await self._open_channel())
        try:
            yield publisher
        except BaseException:
            # Late answers would be read as the next batch's. The idle channels go too, so that the
            # next batch opens one and finds out whether the broker still answers.
            for spent in [publisher, *self._idle]:
                self._in_background(spent.channel.close())
            self._idle.clear()
            raise
        self._idle.append(publisher)

    async def _open_channel(self) -> Any:
        try:
            return await asyncio.shield(self._in_background(self._amqp.channel()))
        except asyncio.CancelledError:
            # A broker that blocks reads nothing, and a new connection would only take more copies.
            if self.why_blocked is None:
                self._is_stalled = True
            raise

    async def declare(self, exchange: str, queue: str) -> None:
        """Make the exchange or, for the default exchange, the queue."""
        name = exchange or queue
        if name in self.declared:
            return
        # Refused when it exists with other arguments, as a quorum queue does. Then it is there.
        with suppress(ChannelPreconditionFailed):
            async with self.publisher() as publisher:
                if exchange:
                    await publisher.channel.exchange_declare(
                        exchange, exchange_type="topic", durable=True
                    )
                else:
                    await publisher.channel.queue_declare(queue, durable=True)
        self.declared.add(name)

    async def aclose(self) -> None:
        for chore in self._chores:
            chore.cancel()
        try:
            await asyncio.wait(
                [self._in_background(self._connection.close())], timeout=GOODBYE_SECONDS
            )
        finally:
            if self._socket.transport is not None:
                self._socket.transport.abort()
        if self._chores:
            await asyncio.wait(self._chores, timeout=GOODBYE_SECONDS)

    def _in_background(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        def forget(task: asyncio.Task[Any]) -> None:
            self._chores.remove(task)
            if not task.cancelled():
                task.exception()  # it shows as a broken link, so asyncio need not log it

        task = asyncio.create_task(work)
        self._chores.add(task)
        task.add_done_callback(forget)
        return task
