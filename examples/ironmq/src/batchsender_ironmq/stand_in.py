"""A small imitation of IronMQ, for tests. It keeps its messages in memory and listens on loopback.

It follows the vendor's API reference. Where that is silent, a comment marks the assumption.
"""

import json
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Self

from aiohttp import web
from anyio.from_thread import start_blocking_portal

DAY = 86400
LARGEST_REQUEST = 64_000

Json = dict[str, Any]


class _Refusal(Exception):
    def __init__(self, status: int, words: str) -> None:
        self.status = status
        self.words = words


@dataclass
class _Message:
    id: str
    body: str
    hidden_until: float
    expires_at: float
    reserved_count: int = 0
    reservation_id: str | None = None

    def shown(self) -> Json:
        return {"id": self.id, "body": self.body, "reserved_count": self.reserved_count}


@dataclass
class _Queue:
    expiration: int = 7 * DAY
    messages: dict[str, _Message] = field(default_factory=dict)


class _Project:
    """Owns the queues, and answers the requests about them."""

    def __init__(self, clock: Callable[[], float], shortest_lease: int) -> None:
        self._clock = clock
        self._shortest_lease = shortest_lease
        self._queues: dict[str, _Queue] = {}
        self._ids = count(6 * 10**18)

    def answer(self, method: str, path: list[str], options: Json) -> tuple[int, Json]:
        match method, path:
            case "GET", []:
                return 200, self._list(options)
            case "PUT", [name]:
                if name in self._queues:  # This is an assumption.
                    raise _Refusal(409, "Queue already exists")
                self._queues[name] = _Queue()
                return 200, self._configure(name, options)
            case "GET" | "PATCH", [name]:
                return 200, self._configure(name, options)
            case "POST", [name, "messages"]:
                return 201, self._post(name, options)
            case "GET", [name, "messages"]:
                return 200, {"messages": [each.shown() for each in self._due(name, options)]}
            case "POST", [name, "reservations"]:
                due = self._due(name, options)
                return 200, {"messages": [self._reserve(each, options) for each in due]}
            case "POST", [name, "messages", id, "touch"]:
                return 200, {"msg": "Touched", **self._hold(self._held(name, id, options), options)}
            case "POST", [name, "messages", id, "release"]:
                message = self._held(name, id, options)
                message.hidden_until = self._clock() + _number(options, "delay", 0, 0, 7 * DAY)
                message.reservation_id = None
                return 200, {"msg": "Released"}
            case "DELETE", [name, "messages"]:
                return 200, self._delete(name, options)
        raise _Refusal(404, "Endpoint not found")

    def _queue(self, name: str) -> _Queue:
        if (queue := self._queues.get(name)) is None:
            raise _Refusal(404, "Queue not found")
        now = self._clock()
        queue.messages = {id: each for id, each in queue.messages.items() if each.expires_at > now}
        return queue

    def _list(self, options: Json) -> Json:
        prefix, previous = options.get("prefix", ""), options.get("previous", "")
        names = sorted(name for name in self._queues if name.startswith(prefix) and name > previous)
        page = names[: _number(options, "per_page", 30, 1, 100)]
        return {"queues": [{"name": name} for name in page]}

    def _configure(self, name: str, options: Json) -> Json:
        queue, settings = self._queue(name), options.get("queue", {})
        queue.expiration = _number(settings, "message_expiration", queue.expiration, 1, 30 * DAY)
        size = len(queue.messages)  # It is an assumption that this counts the hidden ones.
        return {"queue": {"name": name, "size": size, "message_expiration": queue.expiration}}

    def _post(self, name: str, options: Json) -> Json:
        queue, now = self._queues.setdefault(name, _Queue()), self._clock()
        new = [
            _Message(
                id=str(next(self._ids)),
                body=each["body"],
                hidden_until=now + _number(each, "delay", 0, 0, 7 * DAY),
                expires_at=now + queue.expiration,
            )
            for each in options["messages"]
        ]
        queue.messages.update((each.id, each) for each in new)
        return {"ids": [each.id for each in new], "msg": "Messages put on queue."}

    def _due(self, name: str, options: Json) -> list[_Message]:
        """It is an assumption that a peek, like a reservation, passes over the hidden ones."""
        now, messages = self._clock(), self._queue(name).messages.values()
        due = [each for each in messages if each.hidden_until <= now]
        return due[: _number(options, "n", 1, 1, 100)]

    def _reserve(self, message: _Message, options: Json) -> Json:
        reservation = self._hold(message, options)
        message.reserved_count += 1
        return message.shown() | reservation

    def _hold(self, message: _Message, options: Json) -> Json:
        seconds = _number(options, "timeout", 60, self._shortest_lease, DAY)
        message.hidden_until = self._clock() + seconds
        message.reservation_id = secrets.token_hex(16)
        return {"reservation_id": message.reservation_id}

    def _held(self, name: str, id: str, options: Json) -> _Message:
        if (message := self._queue(name).messages.get(id)) is None:
            raise _Refusal(404, "Message not found")  # The words are an assumption.
        is_current = message.reservation_id == options["reservation_id"]
        if not is_current or message.hidden_until <= self._clock():
            raise _Refusal(403, "Reservation timed out")
        return message

    def _delete(self, name: str, options: Json) -> Json:
        # It assumes the worst: an empty list clears the queue as an empty body does, and one bad
        # reservation keeps all the others from being deleted.
        if not (entries := options.get("ids")):
            self._queue(name).messages.clear()
            return {"msg": "Cleared"}
        if len(entries) > 100:
            raise _Refusal(400, "Too many ids")
        for id in {self._held(name, each["id"], each).id for each in entries}:
            del self._queues[name].messages[id]
        return {"msg": "Deleted"}


def _number(options: Json, name: str, default: int, least: int, most: int) -> int:
    text = str(options.get(name, default))
    if not (text.isdecimal() and least <= int(text) <= most):
        raise _Refusal(400, f"{name} must be a whole number from {least} to {most}")
    return int(text)


class StandIn:
    """Owns a server, on a thread of its own, for the length of a `with` block.

    A test that cannot wait out a 30 s lease passes its own `clock`, or a lower `shortest_lease`.
    """

    project_id = "demo"
    token = "not-a-real-token"

    def __init__(
        self, *, clock: Callable[[], float] = time.monotonic, shortest_lease: int = 30
    ) -> None:
        self._project = _Project(clock, shortest_lease)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            self._portal = stack.enter_context(start_blocking_portal())
            self._portal.call(self._start)
            stack.callback(self._portal.call, self._stop)
            self._stack = stack.pop_all()
        self.port: int = self._listener.getsockname()[1]
        self.url = f"ironmq://{self.project_id}:{self.token}@127.0.0.1:{self.port}?protocol=http"
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def restart(self) -> None:
        """Close every connection, and keep the messages."""
        self._portal.call(self._stop)
        self._portal.call(self._start)

    async def _start(self) -> None:
        self._runner = web.ServerRunner(web.Server(self.handle, access_log=None))
        await self._runner.setup()
        await web.SockSite(self._runner, self._listener.dup()).start()

    async def _stop(self) -> None:
        await self._runner.cleanup()

    async def handle(self, request: web.BaseRequest) -> web.Response:
        """Answer one request. A subclass can override this to add a fault."""
        base, data = f"/3/projects/{self.project_id}/queues", await request.read()
        try:
            if request.headers.get("Authorization") != f"OAuth {self.token}":
                raise _Refusal(401, "Unauthorized")
            if not request.path.startswith(base):
                raise _Refusal(404, "Project not found")
            if len(data) > LARGEST_REQUEST:
                raise _Refusal(400, "Request too large")
            path = request.path.removeprefix(base).split("/")[1:]
            options = json.loads(data) if data else dict(request.query)
            status, reply = self._project.answer(request.method, path, options)
        except _Refusal as refusal:
            status, reply = refusal.status, {"msg": refusal.words}
        return web.json_response(reply, status=status)
