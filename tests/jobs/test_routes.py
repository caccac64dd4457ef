import anyio
import pytest

from batchsender import ConfigurationError, DestinationError, GzipCodec, JsonCodec
from batchsender.jobs import Jobs
from batchsender.jobs.routes import MessageRoute, Router
from batchsender.queues import open_queue
from batchsender.testing import FakeHandler

from ..support.helpers import backend_options, make_sender
from ..support.virtual_time import unix_time_following_the_loop
from .relay import relay, send, set_aside

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["virtual-asyncio", "virtual-trio"])
def anyio_backend(request):
    return backend_options(request.param)


@pytest.fixture
async def queue(monkeypatch):
    with unix_time_following_the_loop(monkeypatch):
        yield open_queue("memory://")


@pytest.mark.parametrize(
    ("pattern", "channel", "address", "result"),
    [
        ("api/{a}/{b}", "{b}<{a}", "api/x/y", "y<x"),
        ("api/{a}/{b}", "{a}", "api/x/y/z", None),
        ("api/{a}/{b}", "{a}", "api//y", None),
        ("api/{a}", "{a}", "my/api/x", None),
        ("{a}.{b}", "{b}<{a}", "x.y.z", "y.z<x"),
        ("{a}-queue", "{a}", "my-queue-queue", "my-queue"),
        ("a.{b}", "{b}", "aXb", None),
        ("api/{rest*}", "{rest}", "api/x/y", "x/y"),
        ("{a}/{b}", "{a}", "{b}/é", "{b}"),
        ("{a}.{b}.{c}.{d}.{e}.{f}.{g}.{h}!", "{a}", "." * 1000, None),  # or it would take years
    ],
    ids=lambda value: str(value)[:20],
)
async def test_what_a_pattern_captures(queue, sink, pattern, channel, address, result):
    await send(queue, address, 1)
    await relay(queue, [MessageRoute("r", pattern, sink, channel=channel)])
    assert [message.channel for message in sink.messages] == ([result] if result else [])
    assert len(await set_aside(queue)) == (0 if result else 1)


async def test_the_first_match_wins_and_the_header_comes_before_the_channel(queue):
    first, second, third = FakeHandler(), FakeHandler(), FakeHandler()
    await send(queue, "a/urgent", 1)
    await send(queue, b"a/other", 2)
    await queue.publish([3], "inbox")
    routes = {"inbox": third, "a/urgent": first, "a/{any}": second}
    await relay(queue, [MessageRoute(name, name, to) for name, to in routes.items()])
    assert (first.payloads, second.payloads, third.payloads) == ([1], [2], [3])


@pytest.mark.parametrize(
    ("destination", "reason"),
    [
        ("b", "no route matches 'b'"),
        (7, "not printable"),
        ("a/\n", "not printable"),
        ("a/" + "x" * 1000, "up to 1,000"),
    ],
    ids=["unknown", "number", "control", "long"],
)
async def test_one_that_cannot_be_routed_is_set_aside_alone(queue, sink, destination, reason):
    await send(queue, destination, 1)
    await send(queue, "a/x", 2)
    await relay(queue, [MessageRoute("r", "a/{x}", sink)])
    [error] = await set_aside(queue)
    assert reason in error
    assert sink.batches == [[2]]


async def test_a_queue_gets_the_same_message_without_its_destination(queue):
    other = open_queue("memory://")
    [sent] = await send(queue, "to/eu", {"n": 1}, key="k", tenant="acme")
    await relay(queue, [MessageRoute("r", "to/{region}", other, channel="orders-{region}")])
    [got] = await other.peek("orders-eu")
    assert (got.id, got.key, got.payload) == (sent, "k", {"n": 1})
    assert got.headers == {"tenant": "acme", "batchsender-hops": 1}


async def test_a_target_with_a_codec_of_its_own_uses_it(queue):
    other = open_queue("memory://", codec=GzipCodec())
    [sent] = await send(queue, "a", {"n": 1})
    await relay(queue, [MessageRoute("r", "a", other)])
    [got] = await other.peek("inbox")
    assert (got.id, got.format.content_encoding, got.payload) == (sent, "gzip", {"n": 1})


@pytest.mark.parametrize("drop_headers", [False, True])
async def test_a_loop_ends(queue, drop_headers):
    [sent] = await queue.publish([1], "inbox")
    await relay(queue, [MessageRoute("r", "{any}", queue, drop_headers=drop_headers)])
    [failed] = await queue.peek("inbox", "failed")
    assert failed.id == sent
    assert "relayed 10 times" in failed.last_error


async def test_batches_are_kept_within_the_targets_limits(queue):
    sink = FakeHandler(codec=JsonCodec())
    sink.max_batch_messages, sink.max_batch_bytes = 3, 5
    await send(queue, "a", b"1", b"2", b"3", b"4", b"too large", b"555", b"666")
    await relay(queue, [MessageRoute("r", "a", sink)])
    assert sink.batches == [[b"1", b"2", b"3"], [b"4", b"555"], [b"666"]]
    [error] = await set_aside(queue)
    assert error.startswith("route 'r': the message has 9 bytes")


@pytest.fixture
async def two_routes(queue):
    for number in range(3):
        await send(queue, "good", number)
        await send(queue, "bad", number)
    good, bad = FakeHandler(), FakeHandler()
    return (
        good,
        bad,
        [MessageRoute("good", "good", good), MessageRoute("bad", "bad", bad, timeout=3)],
    )


@pytest.mark.parametrize(
    ("fault", "settings"),
    [
        (lambda bad: bad.raise_error(DestinationError("down"), times=5), {}),
        (lambda bad: bad.hang(times=2), {}),
        (lambda bad: bad.hang(times=2), {"handler_timeout": 1}),
    ],
    ids=["down", "hung", "hung past handler_timeout"],
)
async def test_an_outage_uses_no_try_and_repeats_no_other_route(queue, two_routes, fault, settings):
    good, bad, routes = two_routes
    fault(bad)
    await relay(queue, routes, tries=1, **settings)
    assert good.batches == [[0, 1, 2]]
    assert sorted(bad.payloads) == [0, 1, 2]


async def test_a_failing_message_uses_its_own_tries(queue, two_routes):
    good, bad, routes = two_routes
    bad.fail(1, times=None)
    await relay(queue, routes, tries=3)
    assert (good.batches, bad.batches) == ([[0, 1, 2]], [[0, 1, 2], [1], [1]])
    assert await set_aside(queue) == [
        "failed 3 attempt(s); last error: FakeHandler failed it (route 'bad')"
    ]


async def test_a_slow_target_gets_each_message_once_and_in_order(queue):
    slow = FakeHandler(delay=0.7)
    slow.max_batch_messages = 1
    await send(queue, "a", *range(20))
    await relay(queue, [MessageRoute("r", "a", slow)], handler_timeout=5, tries=1)
    assert slow.batches == [[number] for number in range(20)]


async def test_a_message_that_hangs_its_target_does_not_stay_first_in_line(queue):
    class Hanging(FakeHandler):
        max_batch_messages = 1

        async def send_batch(self, messages, channel):
            await anyio.sleep(1000 if messages[0].payload == 0 else 0)
            return await super().send_batch(messages, channel)

    sink = Hanging()
    await send(queue, "a", 0, 1, 2)
    routes = [MessageRoute("r", "a", sink, timeout=2)]
    await relay(queue, routes, until=lambda: len(sink.payloads) == 2, concurrency=1)
    assert sorted(sink.payloads) == [1, 2]


async def test_a_sender_can_use_a_router_and_closes_its_targets(sink):
    async with make_sender(Router([MessageRoute("r", "a/{x}", sink, channel="{x}")])) as sender:
        await sender.send({"n": 1}, "a/b")
        assert sink.is_open
    assert [(each.channel, each.payload) for each in sink.messages] == [("b", {"n": 1})]
    assert not sink.is_open


URL = "http://user:hunter2@127.0.0.1"  # for routes that never send


@pytest.mark.parametrize(
    ("pattern", "to", "options", "complaint"),
    [
        ("{a}{b}", URL, {}, "touch"),
        ("{a}/{a}", URL, {}, "one name"),
        ("{a*}/b", URL, {}, "very end"),
        ("a/*", URL, {}, "all the rest"),
        ("{a", URL, {}, "stray brace"),
        ("{a}", URL + "/{b}", {}, "the pattern lacks"),
        ("{a}", URL + "{a}", {}, "URL is not valid"),
        ("{a}", URL + ":{a}/", {}, "URL is not valid"),
        ("{a}", "http://{a}@127.0.0.1/", {}, "URL is not valid"),
        ("{a}", "{a}://127.0.0.1/", {}, "only in the path"),
        ("{a}", "sqlite:///{a}.db", {}, "only in the path"),
        ("{a}", "kinesis://{a}", {}, "use them in channel"),
        ("{a}", URL, {"options": {"header": {}}}, "did you mean headers"),
        ("{a}", URL, {"options": {"envelope": True}}, "for batches"),
        ("{a}", URL, {"timeout": 0}, "timeout=0"),
        ("{a}", URL, {"job": "mail"}, "give both"),
        ("{a}", Jobs("memory://"), {"job": "mail"}, "match 'mail'"),
        ("{a}", print, {}, "not a handler"),
    ],
)
def test_a_wrong_route_is_refused_at_once(pattern, to, options, complaint):
    route = MessageRoute("r", pattern, to, **options)
    with pytest.raises(ConfigurationError, match=f"route 'r': .*{complaint}") as raised:
        Router([route])
    assert "hunter2" not in f"{raised.value} {route!r}"


def test_ids_are_unique(sink):
    with pytest.raises(ConfigurationError, match="its own"):
        Router([MessageRoute("r", "a", sink), MessageRoute("r", "b", sink)])
