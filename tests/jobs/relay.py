"""What the tests of routes share."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import anyio

from batchsender import RetryPolicy
from batchsender.jobs.routes import Router
from batchsender.queues import Worker, WorkerSettings

QUICK = RetryPolicy(initial_delay=0.002, max_delay=0.01)


async def send(queue, destination, *payloads, key=None, **headers):
    headers = {"destination": destination, **headers}
    return await queue.publish(payloads, "inbox", key=key, headers=headers)


async def relay(queue, routes, channels=("inbox",), until=None, **settings):
    """Run a worker until the channels are empty, or `until()` is true."""
    worker = Worker(queue, WorkerSettings(retry=QUICK, **settings), channels=channels)
    worker.add_message_handler(Router(routes))

    async def is_over():
        if until:
            return until()
        lengths = [await queue.length(channel) for channel in channels]
        return not any(each.pending or each.in_progress for each in lengths)

    with anyio.fail_after(300):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(worker.run)
            while not await is_over():
                await anyio.sleep(0.01)
            worker.stop()


async def set_aside(queue, channel="inbox"):
    return [each.last_error for each in await queue.peek(channel, "failed", 0, 100)]


@contextmanager
def rest_service():
    """It answers `status(request)`, and keeps every request with its raw path."""
    service = SimpleNamespace(requests=[], status=lambda request: 200, reply_headers={})

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            request = SimpleNamespace(path=self.path, headers=self.headers, body=body)
            service.requests.append(request)
            request.status = service.status(request)
            self.send_response(request.status)
            for name, value in {"Content-Length": "0", **service.reply_headers}.items():
                self.send_header(name, value)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        service.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield service
        finally:
            server.shutdown()
