"""A loopback TCP proxy that can stall, cut or refuse its connections."""

import asyncio
from contextlib import suppress

BATCH_BYTES = 1000  # more than a handshake or a heartbeat has


class Proxy:
    def __init__(self, target_port, port=0):
        self.target_port = target_port  # for new connections; a change is a failover
        self.port = port
        self.connections = 0  # so far, those refused included
        self.refusals = 0  # how many of the next connections to drop at once
        self._gates = {}  # of each open socket's writer; set while bytes may pass
        self._saw_batch = asyncio.Event()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", self.port)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()
        await asyncio.sleep(0.01)

    def stall(self):
        """The connections that are open now stay open, and carry nothing, not even a close."""
        for gate in self._gates.values():
            gate.clear()

    def resume(self):
        """What the stall held back arrives late."""
        for gate in self._gates.values():
            gate.set()

    def cut(self):
        for writer in self._gates:
            writer.transport.abort()
        self.resume()

    async def stall_at_next_batch(self):
        await self.next_batch()
        self.stall()

    async def next_batch(self):
        """Return as a batch passes to the server, before the answer can have come back."""
        self._saw_batch.clear()
        await self._saw_batch.wait()

    async def _serve(self, client_reader, client):
        self.connections += 1
        if self.refusals:
            self.refusals -= 1
            return client.transport.abort()
        try:
            server_reader, server = await asyncio.open_connection("127.0.0.1", self.target_port)
        except OSError:
            return client.transport.abort()
        gate = self._gates[client] = self._gates[server] = asyncio.Event()
        gate.set()
        await asyncio.gather(
            self._carry(client_reader, server, gate, to_server=True),
            self._carry(server_reader, client, gate, to_server=False),
        )
        del self._gates[client], self._gates[server]
        return None

    async def _carry(self, reader, writer, gate, to_server):
        with suppress(OSError):
            while data := await reader.read(65536):
                await gate.wait()
                if writer.is_closing():
                    break
                writer.write(data)
                if to_server and len(data) >= BATCH_BYTES:
                    self._saw_batch.set()
                await writer.drain()
        await gate.wait()
        writer.close()
