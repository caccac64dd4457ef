"""A loopback TCP proxy that can stall or cut its connections."""

import asyncio
from contextlib import suppress


class Proxy:
    def __init__(self, target_port, port=0):
        self._target_port = target_port
        self.port = port
        self._writers = []
        self._stalled = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", self.port)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()
        await asyncio.sleep(0.01)

    def stall(self):
        """The connections that are open now stay open, and carry nothing more."""
        self._stalled.update(self._writers)

    def cut(self):
        while self._writers:
            self._writers.pop().transport.abort()

    async def _serve(self, client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self._target_port)
        self._writers += [client_writer, server_writer]
        await asyncio.gather(
            self._carry(client_reader, server_writer), self._carry(server_reader, client_writer)
        )

    async def _carry(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                if writer not in self._stalled:
                    writer.write(data)
                    await writer.drain()
        writer.close()
