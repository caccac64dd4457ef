import asyncio
import logging
import threading
import time

import anyio
import pytest

from batchsender import DestinationError, RetryPolicy
from batchsender.handlers.http import HttpHandler

from ..support.helpers import make_sender, until
from ..support.http_endpoint import ONCE, QUICK, deliver

pytestmark = pytest.mark.anyio


class Tokens:
    """Issues tokens. The endpoint accepts the latest one, until it expires."""

    def __init__(self, endpoint):
        self.issued, self.valid, self.refusal = 0, None, 401
        endpoint.answer = self._answer

    def _answer(self, request):
        return None if request.raw.headers["Authorization"] == self.valid else self.refusal

    def issue(self):
        self.issued += 1
        self.valid = f"Bearer SECRET-{self.issued}"
        return {"Authorization": self.valid}

    def plain(self):
        assert threading.current_thread() is not threading.main_thread()
        time.sleep(0.01)
        return self.issue()

    async def awaited(self):
        await anyio.sleep(0.01)
        return self.issue()


@pytest.fixture
def tokens(endpoint):
    return Tokens(endpoint)


@pytest.fixture
def short_rest(monkeypatch):
    monkeypatch.setattr("batchsender.handlers.http.auth.REST_SECONDS", 0.05)


@pytest.mark.parametrize("kind", ["plain", "awaited", "plain that returns an awaitable"])
async def test_an_expiry_costs_eight_calls_one_token_and_no_attempt(endpoint, tokens, kind):
    auth = getattr(tokens, kind, lambda: tokens.awaited())
    handler = HttpHandler(endpoint.url, auth=auth, max_batch_messages=1)
    async with make_sender(handler, retry=ONCE, max_concurrency=8) as sender:
        for start in (0, 16, 32):
            tokens.valid = None
            sender.enqueue_many(range(start, start + 16), "events")
            await sender.wait_for_idle(20)
    assert sorted(endpoint.accepted) == list(range(48))
    assert tokens.issued == 3
    assert len(endpoint.requests) > 48 + 2  # Several calls met each expiry.


async def test_a_late_401_does_not_discard_the_new_token(endpoint, tokens):
    async def refuse_late():
        await until(lambda: endpoint.accepted)
        return 401

    endpoint.script = [refuse_late(), 401]
    await deliver(HttpHandler(endpoint.url, auth=tokens.awaited, max_batch_messages=1), [1, 2])
    assert (sorted(endpoint.accepted), tokens.issued) == ([1, 2], 2)


@pytest.mark.parametrize("status", [401, 403])
async def test_refusing_every_token_makes_no_storm(endpoint, tokens, status):
    endpoint.script = [status] * 30
    stopwatch = time.monotonic()
    handler = HttpHandler(endpoint.url, auth=tokens.awaited, max_batch_messages=1)
    await deliver(handler, range(8))
    assert sorted(endpoint.accepted) == list(range(8))
    assert tokens.issued <= 3 + (time.monotonic() - stopwatch)


async def test_a_403_renews_an_old_token(endpoint, tokens, monkeypatch):
    monkeypatch.setattr("batchsender.handlers.http.auth.LEAST_AGE_FOR_FORBIDDEN", 0)
    async with make_sender(HttpHandler(endpoint.url, auth=tokens.awaited), retry=ONCE) as sender:
        await sender.send(1, "events")
        tokens.valid, tokens.refusal = None, 403
        await sender.send(2, "events")
    assert (endpoint.accepted, tokens.issued) == ([1, 2], 2)


@pytest.mark.usefixtures("short_rest")
@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (ConnectionError("SECRET"), "auth raised ConnectionError"),
        (DestinationError("the vault is sealed"), "the vault is sealed"),
        ("SECRET", "no valid headers"),
        ({"Authorization": "SECRET\n"}, "no valid headers"),
    ],
)
async def test_a_failing_auth_is_an_outage(endpoint, tokens, caplog, answer, reason):
    async def auth():
        asked.append(time.monotonic())
        await anyio.sleep(0.005)
        if len(asked) > 2:
            return tokens.issue()
        if isinstance(answer, Exception):
            raise answer
        return answer

    asked = []
    caplog.set_level(logging.DEBUG, "batchsender")
    retry = RetryPolicy(initial_delay=0.001, max_delay=0.002, stuck_after=0.001)
    await deliver(HttpHandler(endpoint.url, auth=auth, max_batch_messages=1), range(8), retry=retry)
    assert sorted(endpoint.accepted) == list(range(8))
    assert asked[2] - asked[0] >= 0.1  # The calls that waited did not each ask again.
    assert reason in caplog.text
    assert "SECRET" not in caplog.text


@pytest.mark.usefixtures("short_rest")
@pytest.mark.parametrize("is_async", [False, True])
async def test_an_auth_that_hangs_is_asked_again(endpoint, tokens, is_async):
    released = threading.Event()
    answers = [asyncio.Event().wait if is_async else released.wait]

    def auth():
        return answers.pop()() if answers else tokens.issue()

    handler = HttpHandler(endpoint.url, auth=auth)
    try:
        await deliver(handler, [1], retry=QUICK, handler_timeout=0.2)
    finally:
        released.set()
    assert set(endpoint.accepted) == {1}
