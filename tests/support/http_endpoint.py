"""A loopback HTTP server that records its requests, and answers as a test tells it to."""

import asyncio
import json
import time
from types import SimpleNamespace

from aiohttp import web

from batchsender import RetryPolicy

from .helpers import make_sender

QUICK = RetryPolicy(initial_delay=0.002, max_delay=0.01)
ONCE = RetryPolicy(max_attempts=1)
UNUSED_URL = "http://127.0.0.1/"  # for handlers that never send


class Endpoint:
    """Answers with `script`, then with `answer(request)`: a status, a response, or None for 200."""

    def __init__(self):
        self.script, self.requests, self.accepted = [], [], []
        self.answer = lambda request: None

    async def start(self, ssl_context=None):
        app = web.Application(client_max_size=2**24)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self.runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0, ssl_context=ssl_context).start()
        self.host = f"127.0.0.1:{self.runner.addresses[-1][1]}"
        self.url = f"{'https' if ssl_context else 'http'}://{self.host}/in"

    async def _handle(self, raw):
        body = await raw.read()
        is_lines = raw.content_type == "application/x-ndjson"
        values = list(map(json.loads, body.decode().splitlines())) if is_lines else json.loads(body)
        request = SimpleNamespace(
            raw=raw, body=body, values=values, at=time.monotonic(), transport=raw.transport
        )
        self.requests.append(request)
        answer = self.script.pop(0) if self.script else self.answer(request)
        if asyncio.iscoroutine(answer):
            answer = await answer
        if not isinstance(answer, web.StreamResponse):
            answer = web.Response(status=answer or 200, text=f"you said {body}"[:500])
        if answer.status < 300:
            self.accepted += values
        return answer


async def deliver(handler, values, channel="events", **settings):
    sender = make_sender(handler, **{"retry": QUICK, **settings})
    sender.enqueue_many(values, channel)
    async with sender:
        assert await sender.wait_for_idle(20)
    return sender
