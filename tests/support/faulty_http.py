"""Loopback HTTP servers with faults that a real one cannot be told to have."""

import asyncio
import re
import socket
from contextlib import asynccontextmanager, contextmanager, suppress

import psutil


@asynccontextmanager
async def answering(reply, tls=None):
    """Answers every request with the bytes of `reply(number of the connection)`. Yields a port."""

    async def serve(reader, writer):
        writers.append(writer)
        number = len(writers) - 1
        with suppress(OSError, asyncio.IncompleteReadError):
            while True:
                length = re.search(
                    rb"(?i)content-length: (\d+)", await reader.readuntil(b"\r\n\r\n")
                )
                await reader.readexactly(int(length[1]) if length else 0)
                writer.write(reply(number))

    writers = []
    server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()
        for writer in writers:
            writer.transport.abort()
        await asyncio.sleep(0.01)


def response(status, body=b"", headers=b""):
    return b"HTTP/1.1 %d X\r\n%bContent-Length: %d\r\n\r\n%b" % (status, headers, len(body), body)


@contextmanager
def never_reading():
    """Yields a port on which connections open, and nothing is read."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def sockets_to(port):
    return sum(each.raddr[1:] == (port,) for each in psutil.Process().net_connections("tcp"))
