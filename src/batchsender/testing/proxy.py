"""A TCP proxy on the loopback interface, for putting faults between a handler and its server."""

import socket
import threading
from contextlib import suppress
from typing import Literal, Self


class FaultyProxy:
    """A TCP proxy on the loopback interface that can cut or silence its connections.

    Inside a `with` block, it forwards its own `port` to `target_port`. It runs in threads of its
    own, so it serves any event loop and any forked child.
    """

    def __init__(self, target_port: int, target_host: str = "127.0.0.1") -> None:
        self._target = (target_host, target_port)
        self._state: Literal["up", "down", "silent", "closed"] = "up"
        self._links: set[_Link] = set()
        #: It guards the state and the links, so that no new link escapes a fault.
        self._lock = threading.Lock()
        #: How many connections clients have made so far, those turned away included.
        self.connections = 0

    def __enter__(self) -> Self:
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._listener.getsockname()[1]
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.go_down()
        self._state = "closed"
        # Closing a socket does not wake a thread that waits in accept(), but a connection does.
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", self.port)).close()
        self._acceptor.join()

    @property
    def open_connections(self) -> int:
        """How many clients are connected now."""
        return len(self._links)

    def go_down(self) -> None:
        """Cut every connection, and cut each new one at once."""
        with self._lock:
            self._state = "down"
            for link in self._links:
                link.cut()

    def go_silent(self) -> None:
        """Keep connections open, and carry nothing on them, not even a close."""
        with self._lock:
            self._state = "silent"
            for link in self._links:
                link.is_silent = True

    def recover(self) -> None:
        """Serve new connections. The silent ones stay silent, as they do when a host has died."""
        self._state = "up"

    def _accept(self) -> None:
        with self._listener:
            while self._state != "closed":
                client, _ = self._listener.accept()
                with self._lock:
                    self.connections += 1
                    if self._state in ("down", "closed"):
                        client.close()
                        continue
                    link = _Link(client, is_silent=self._state == "silent")
                    self._links.add(link)
                threading.Thread(target=self._serve, args=[link], daemon=True).start()

    def _serve(self, link: "_Link") -> None:
        link.run(self._target)
        with self._lock:
            self._links.remove(link)
            link.close()


class _Link:
    """Owns one client's socket, and the socket to the server that goes with it."""

    def __init__(self, client: socket.socket, is_silent: bool) -> None:
        self.is_silent = is_silent
        self._sockets = [client]
        self._is_cut = threading.Event()

    def run(self, target: tuple[str, int]) -> None:
        """Return when either side has closed, or the link is cut."""
        try:
            self._sockets.append(socket.create_connection(target))
        except OSError:
            return
        client, server = self._sockets
        replies = threading.Thread(target=self._carry, args=[server, client], daemon=True)
        replies.start()
        self._carry(client, server)
        replies.join()

    def _carry(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(256 * 1024)) and not self.is_silent:
                sink.sendall(data)
        if self.is_silent:
            self._is_cut.wait()
        self.cut()

    def cut(self) -> None:
        self._is_cut.set()
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for each in self._sockets:
            each.close()
