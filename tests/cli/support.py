import asyncio
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from batchsender.queues import DEFAULT_URL, open_queue


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]


def on_queue(action, url=DEFAULT_URL, **options):
    async def act():
        async with open_queue(url, **options) as queue:
            return await action(queue)

    return asyncio.run(act())


def publish(payloads, channel="default", **options):
    return on_queue(lambda queue: queue.publish(payloads, channel), **options)


def publish_failed(payloads, channel="default", error="it broke"):
    async def fail(queue):
        ids = await queue.publish(payloads, channel)
        await queue.set_aside(channel, await queue.lease(channel, len(ids)), error=error)
        return ids

    return on_queue(fail)


def stored(channel="default", state="pending", **options):
    return on_queue(lambda queue: queue.peek(channel, state, 0, 100_000), **options)


def bodies(channel="default", state="pending", **options):
    return [each.body.decode() for each in stored(channel, state, **options)]


def numbers(count):
    return "".join(f"{number}\n" for number in range(1, count + 1)).encode()


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return result


@contextmanager
def receiver(status_for):
    """An HTTP server. `status_for(values)` answers each request; None leaves it unanswered."""
    accepted, is_over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            values = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if (status := status_for(values)) is None:
                is_over.wait()
                return
            accepted.extend(values if status == 200 else [])
            self.send_response(status)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", accepted
        finally:
            is_over.set()
            server.shutdown()
