import os
import signal
import socket

import anyio
import pytest

from batchsender import ConfigurationError, InvalidMessage, MessageTooLarge
from batchsender.queues import ABANDONED, Length, QueueError, Unsupported, open_queue
from batchsender.testing import QueueContract

from ..support.beanstalk import Beanstalkd
from ..support.helpers import backend_options, backends, until
from ..support.proxy import Proxy

pytestmark = pytest.mark.anyio

take = QueueContract().take


@pytest.fixture
def anyio_backend(request):
    return backend_options(getattr(request, "param", "asyncio"))


@pytest.fixture
def server(tmp_path):
    """It starts in a moment, so each test has its own."""
    with Beanstalkd(tmp_path, "-s", "1048576") as server:
        yield server


@pytest.fixture
def url(server):
    return server.url


@pytest.fixture
async def queue(url):
    async with open_queue(url) as queue:
        yield queue


@pytest.fixture
def other(server):
    with server.client("events") as client:
        yield client


class TestBeanstalk(QueueContract):
    lacks = frozenset(
        {"peek pending", "peek in_progress", "late acknowledgements", "delete pending"}
    )

    async def test_it_says_how_long_the_next_message_has_waited(self, queue):
        self.moment = 0.6  # The server gives ages in whole seconds.
        await super().test_it_says_how_long_the_next_message_has_waited(queue)

    async def test_a_delayed_message_has_waited_only_since_it_became_due(self, queue):
        self.moment = 0.6  # The delay is then rounded up by more than an age can be wrong.
        await super().test_a_delayed_message_has_waited_only_since_it_became_due(queue)

    @pytest.fixture
    def restart_server(self, server):
        return server.restart

    @pytest.fixture
    def publish_bare(self, server):
        async def put(tube, text):
            with server.client(tube) as client:
                client.put(text.encode())

        return put


@backends("asyncio", "trio")
async def test_a_lease_outlasts_the_shortest_time_to_run(queue, other):
    job = other.put(b"a", ttr=1)
    leased = await take(queue, 1)
    assert await queue.lease("events") == []  # to which the server says DEADLINE_SOON
    await anyio.sleep(1.5)
    assert (other.stats_job(job)["state"], other.stats_job(job)["timeouts"]) == ("reserved", 0)
    await queue.acknowledge("events", leased)
    assert await queue.length("events") == Length(0, 0, 0)


async def test_a_stale_lease_can_only_acknowledge_a_later_one_on_its_connection(queue):
    await queue.publish(["a"], "events")
    stale = await take(queue, 1, seconds=0.05)
    fresh = await take(queue, 1)
    await queue.set_aside("events", stale)
    assert await queue.length("events") == Length(0, 1, 0)
    await queue.acknowledge("events", stale)
    assert await queue.extend("events", fresh) == fresh
    assert await queue.length("events") == Length(0, 0, 0)


@pytest.mark.parametrize("loss", ["lapse", "restart"])
async def test_a_lost_reservation_that_nobody_took_can_be_renewed_or_settled(
    server, queue, other, loss
):
    await queue.publish(range(3), "events")
    kept, done, failed = await take(queue, 3, seconds=0.05 if loss == "lapse" else 60)
    if loss == "lapse":
        await until(lambda: other.stats_tube("events")["current-jobs-ready"] == 3)
    else:
        server.restart()
        for call in (queue.length, queue.lease):
            with pytest.raises(QueueError):
                await call("events")
    assert await queue.extend("events", [kept]) == []
    await queue.acknowledge("events", [done])
    await queue.set_aside("events", [failed])
    assert await queue.length("events") == Length(0, 1, 1)


@pytest.mark.parametrize("end", ["resume", "cut"])
async def test_a_silent_connection_loses_no_lease_and_repeats_no_finished_job(
    server, queue, other, end
):
    await queue.publish(["a"], "events")
    async with (
        Proxy(server.port) as proxy,
        open_queue(f"beanstalk://127.0.0.1:{proxy.port}") as far,
    ):
        leased = await take(far, 1)
        proxy.stall()
        with pytest.raises(QueueError, match="no answer"):
            await far.extend("events", leased, timeout=0.1)
        assert await far.extend("events", leased, timeout=5) == []
        assert await queue.lease("events") == []
        with pytest.raises(QueueError, match="does not answer"):
            await far.release("events", leased, timeout=5)
        await far.acknowledge("events", leased, timeout=5)
        getattr(proxy, end)()
        await until(lambda: not other.stats_tube("events")["current-jobs-reserved"])
        if end == "cut":  # That cut the new connection too.
            with pytest.raises(QueueError):
                await far.lease("events")
        assert await far.lease("events") == []
    assert await queue.length("events") == Length(0, 0, 0)


async def test_a_timeout_on_a_slow_server_frees_no_running_job(server, queue, other):
    await queue.publish(["a"], "events")
    leased = await take(queue, 1)
    server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(QueueError, match="no answer"):
        await queue.extend("events", leased, timeout=0.1)
    server.process.send_signal(signal.SIGCONT)
    await anyio.sleep(0.25)
    assert other.stats_tube("events")["current-jobs-reserved"] == 1
    await queue.set_aside("events", leased)
    assert await queue.length("events") == Length(0, 0, 1)
    await until(lambda: other.stats()["current-connections"] == 3)  # The old ones have closed.


async def test_a_glance_notices_each_way_in_which_a_job_becomes_ready(server, queue, other):
    put_literally(server, "theirs", b"so that the server always has a job ready")
    names = ["events", "unused"]
    job = other.put(b"a", delay=600)
    assert await queue.glance(names) == []
    other.kick_job(job)
    assert await queue.glance(names) == ["events"]
    with server.client("events") as dying:
        dying.reserve()
        assert await queue.glance(names) == []
    await until(lambda: other.stats_job(job)["state"] == "ready")
    assert await queue.glance(names) == ["events"]
    other.pause_tube("events", 600)
    assert await queue.glance(names) == []
    assert other.stats_job(job)["reserves"] == 1


async def test_a_glance_covers_more_tubes_than_one_pipeline(queue, other):
    names = [f"tube{number}" for number in range(450)]
    for number, name in enumerate(names):
        other.use(name)
        other.put(b"a", delay=0 if number % 149 == 0 else 600)
    assert await queue.glance(names) == names[::149]


async def test_looking_makes_no_tube(queue, server):
    assert await queue.peek("events", stop=1) == await queue.peek("events", "failed") == []
    assert await queue.waiting_since("events") is await queue.restart_mark() is None
    assert await queue.delete("events", "failed", "a") == 0
    with server.client() as client:
        assert client.tubes() == ["default"]


async def test_commands_on_failed_jobs_miss_none_that_another_has_reserved(queue):
    ids = await queue.publish(range(30), "events")
    await queue.set_aside("events", await take(queue, 30))
    found = []

    async def peek():
        found.append([each.id for each in await queue.peek("events", "failed", 0, 100)])

    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(peek)
    assert [sorted(each) for each in found] == [sorted(ids)] * 3


@pytest.mark.parametrize("body", [b"new", b"old"])
async def test_a_receipt_from_before_a_restart_deletes_no_job_with_the_same_number(tmp_path, body):
    with Beanstalkd(tmp_path, binlog=False) as server:
        async with open_queue(server.url) as queue:
            with server.client("events") as other:
                number = other.put(b"old")
            stale = await take(queue, 1)
            server.restart()
            with server.client("events") as other:
                assert other.put(body) == number
            with pytest.raises(QueueError):
                await queue.acknowledge("events", stale)
            await queue.acknowledge("events", stale)
            [fresh] = await take(queue, 1)
            assert (fresh.body, fresh.id == stale[0].id) == (body, body == b"old")


async def test_a_server_that_lost_its_jobs_asks_for_no_restart_and_lists_channels_anew(tmp_path):
    with Beanstalkd(tmp_path, binlog=False) as server:
        async with open_queue(server.url) as queue:
            await queue.publish(["lost"], "events")
            await queue.request_restart()
            mark = await queue.restart_mark()
            server.restart()
            with pytest.raises(QueueError):
                await queue.restart_mark()
            await queue.publish(["a"], "events")
            assert (await queue.restart_mark(), await queue.channels()) == (mark, ["events"])


async def test_a_cut_connection_gives_its_messages_back(server, queue):
    await queue.publish(["a"], "events")
    async with Proxy(server.port) as proxy:
        async with open_queue(f"beanstalk://127.0.0.1:{proxy.port}") as far:
            await take(far, 1)
            proxy.cut()
            [again] = await take(queue, 1)
        assert (again.attempts, again.last_error) == (2, ABANDONED)


async def test_a_cancelled_lease_returns_at_once_and_loses_nothing(server, queue):
    await queue.publish(["a"], "events")
    server.process.send_signal(signal.SIGSTOP)
    with anyio.move_on_after(0.1) as scope:
        await queue.lease("events", seconds=0.1)
    server.process.send_signal(signal.SIGCONT)
    assert scope.cancelled_caught
    assert [each.payload for each in await take(queue, 1)] == ["a"]


async def test_a_job_with_no_room_for_an_envelope_counts_attempts_and_stays_whole(queue, other):
    other.put(body := os.urandom(65535))
    await queue.release("events", await take(queue, 1), error="no")
    [second] = await take(queue, 1)
    assert (second.attempts, second.last_error) == (2, None)
    await queue.set_aside("events", [second], error="no")
    [failed] = await queue.peek("events", "failed")
    assert await queue.retry("events", [failed.id]) == [failed.id]
    [third] = await take(queue, 1)
    assert (third.body, third.attempts) == (body, 1)


async def test_the_largest_job_can_be_raised(tmp_path):
    with Beanstalkd(tmp_path, "-z", "200000") as server:
        async with open_queue(server.url) as queue:
            with pytest.raises(MessageTooLarge):
                await queue.publish(["x" * 100_000], "events")
        async with open_queue(f"{server.url}?max_job_bytes=200000") as queue:
            await queue.publish(["x" * 100_000], "events")
            assert (await take(queue, 1))[0].payload == "x" * 100_000


async def test_a_job_that_the_server_finds_too_big_is_refused_alone(url):
    async with open_queue(url, max_job_bytes=200_000) as queue:
        with pytest.raises(QueueError, match=r"only 2 were stored.*raise its -z"):
            await queue.publish(["a", "x" * 100_000, "b"], "events")
        assert [each.payload for each in await take(queue, 2)] == ["a", "b"]


async def test_a_draining_server_refuses_messages_and_can_be_emptied(server, queue, other):
    other.put(b"a")
    server.process.send_signal(signal.SIGUSR1)
    await until(lambda: other.stats()["draining"] == "true")
    with pytest.raises(QueueError, match="draining"):
        await queue.publish(["b"], "events")
    await queue.release("events", await take(queue, 1))
    await queue.acknowledge("events", await take(queue, 1))
    assert await queue.length("events") == Length(0, 0, 0)


async def test_other_programs_tubes_and_buried_jobs_are_left_alone(server, queue, other):
    with server.client() as stranger:
        theirs = stranger.put(b"theirs")
    buried = other.put(b"buried")
    other.bury(other.reserve())
    await queue.publish(["a"], "events")
    await queue.set_aside("events", await queue.lease("events", 10))
    assert await queue.purge_failed("events") == 1
    assert await queue.length("default") == Length(1, 0, 0)
    assert await queue.channels() == ["events"]
    assert (other.stats_job(theirs)["reserves"], other.stats_job(buried)["state"]) == (0, "buried")


async def test_the_next_pending_message_can_be_seen(queue):
    assert await queue.peek("events", stop=1) == []
    await queue.publish(["later"], "events", delay=60)
    assert [each.payload for each in await queue.peek("events", stop=1)] == ["later"]
    await queue.publish(["a", "b"], "events")
    assert [each.payload for each in await queue.peek("events", stop=1)] == ["a"]
    with pytest.raises(Unsupported, match="from 0 to 1"):
        await queue.peek("events", stop=2)
    assert (await take(queue, 1))[0].attempts == 1


def put_literally(server, tube, body, **options):
    with server.client(tube) as client:
        client.put(body, **options)


async def test_layout_1_opens_whole(server, queue):
    begin = b'{"batchsender":1,"content_type":"application/json","attempts":2,"last_error":"no",'
    put_literally(server, "events;batchsender", b"batchsender layout 1", delay=2**31 - 1)
    put_literally(server, "events", begin + b'"id":"a","text":"1"}', priority=1024)
    put_literally(server, "events;batchsender-failed", begin + b'"id":"b","text":"2"}')
    put_literally(server, "restart;batchsender-mark", b"abc")
    assert (await queue.channels(), await queue.restart_mark()) == (["events"], "abc")
    assert await queue.retry("events") == ["b"]
    found = [(each.id, each.payload, each.attempts) for each in await take(queue, 2)]
    assert found == [("a", 1, 3), ("b", 2, 1)]


async def test_a_newer_layout_is_left_alone(server, queue, other):
    put_literally(server, "events;batchsender", b"batchsender layout 2", delay=1000)
    job = other.put(b"new")
    with pytest.raises(ConfigurationError, match="upgrade batchsender"):
        await queue.lease("events")
    with pytest.raises(ConfigurationError, match="upgrade batchsender"):
        await queue.publish(["a"], "events")
    assert (other.stats_job(job)["reserves"], other.stats()["total-jobs"]) == (0, 2)


@pytest.mark.parametrize("channel", ["-a", "a b", "é", "a" * 182, "a;batchsender-failed"])
async def test_a_name_that_no_tube_can_have_is_refused(queue, channel):
    with pytest.raises(InvalidMessage, match="cannot name a tube"):
        await queue.publish(["a"], channel)


async def test_the_longest_name_can_fail(queue):
    await queue.publish(["a"], channel := "a" * 181)
    await queue.set_aside(channel, await take(queue, 1, channel))
    assert await queue.length(channel) == Length(0, 0, 1)


async def test_a_server_of_another_kind_is_named_as_such():
    async def answer(stream):
        async with stream:
            await stream.receive()
            await stream.send(b"-ERR unknown command\r\n")

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1", family=socket.AF_INET)
    async with listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, answer)
        port = listener.extra(anyio.abc.SocketAttribute.local_port)
        async with open_queue(f"beanstalk://127.0.0.1:{port}") as queue:
            with pytest.raises(QueueError, match="not from beanstalkd"):
                await queue.length("events")
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize(
    "rest", ["me:hunter2@host", "host:hunter2", "host/hunter2", "?password=hunter2", "?ttr=hunter2"]
)
def test_a_bad_url_is_refused_without_being_quoted(rest):
    with pytest.raises(ConfigurationError) as caught:
        open_queue(f"beanstalk://{rest}")
    assert "hunter2" not in str(caught.value)
