import asyncio
import ssl
import struct
import time

import anyio
import anyio.to_thread
import pika
import pytest

from batchsender import (
    ConfigurationError,
    InvalidMessage,
    MessageTooLarge,
    QueueMessageSender,
    UndeliveredError,
)
from batchsender.handlers.rabbitmq import RabbitMQHandler
from batchsender.queues import Length, QueueError, Unsupported, Worker, open_queue
from batchsender.testing import FakeHandler, QueueContract
from batchsender.testing.contract.base import Base

from ..support.proxy import Proxy


class OnRabbitMQ(Base):
    lacks = frozenset(
        {"peek pending", "peek in_progress", "delete pending", "channels", "in_progress"}
        | {"envelopes", "late acknowledgements", "glance", "age"}
    )

    @pytest.fixture
    def url(self, rabbitmq):
        return rabbitmq.url

    @pytest.fixture
    def name(self, prefix):
        return f"{prefix}events"

    @pytest.fixture
    def publish(self, rabbitmq, name):
        """As another program would."""

        def publish(body, queue=name, **properties):
            with rabbitmq.channel() as channel:
                channel.confirm_delivery()
                channel.basic_publish("", queue, body, pika.BasicProperties(**properties), True)

        return publish


class TestAmqp(OnRabbitMQ, QueueContract):
    @pytest.fixture
    def restart_server(self, rabbitmq):
        def restart():
            rabbitmq.kill()
            rabbitmq.start()

        return restart

    @pytest.fixture
    def publish_bare(self, publish):
        async def publish_bare(queue, text):
            publish(text, queue)

        return publish_bare

    async def test_a_sender_and_a_worker_lose_nothing_across_a_restart_of_the_server(
        self, queue, connect, restart_server
    ):
        """With more that spans it, since a restart is too slow to have twice.

        A delayed message survives it, it costs the waiting no try, and a death then counts again.
        """
        await queue.publish(["a"], "delayed", delay=5)
        await queue.publish(range(40), "waiting")
        await queue.publish([-1], "waiting", priority=-1)
        await self.take(queue, 1, "waiting")
        await super().test_a_sender_and_a_worker_lose_nothing_across_a_restart_of_the_server(
            queue, connect, restart_server
        )
        self.assert_same(await self.take(queue, 1, "delayed"), ["a"])
        async with connect() as doomed:
            await self.take(doomed, 1, "waiting")
        killer, *waiting = await self.take(queue, 41, "waiting")
        assert (killer.payload, killer.attempts, killer.deaths) == (0, 2, 1)
        self.assert_same(waiting, [*range(1, 40), -1])
        assert {(each.attempts, each.last_error) for each in waiting} == {(1, None)}


class TestOtherPrograms(OnRabbitMQ):
    async def test_what_the_handler_publishes_is_consumed(self, queue, url, name):
        async with QueueMessageSender() as sender:
            sender.add_message_handler(RabbitMQHandler(url, declare=True))
            sender.enqueue({"a": 1}, name, headers={"h": 0.1})
        [each] = await self.take(queue, 1)
        assert (each.payload, each.headers, each.attempts) == ({"a": 1}, {"h": 0.1}, 1)

    async def test_any_consumer_can_read_what_is_published(self, queue, rabbitmq, name):
        [plain] = await queue.publish([{"a": 1}], "events")
        await queue.publish(["keyed"], "events", key="k", headers={"h": 1})
        [(first, body), (second, _)] = rabbitmq.drain(name)
        assert (body, first.content_type, first.headers) == (b'{"a":1}', "application/json", None)
        assert (first.message_id, first.delivery_mode) == (plain, 2)
        assert second.headers == {"h": 1, "batchsender-version": 1, "batchsender-key": "k"}

    async def test_a_failed_message_keeps_its_properties(self, queue, rabbitmq, name, publish):
        kept = {"correlation_id": b"\xff\xfe", "reply_to": "r", "priority": 3, "message_id": "m"}
        kept |= {"timestamp": 2**63, "type": "t", "app_id": "a", "content_type": "text/csv"}
        publish("a,b", rabbitmq.declare(name), expiration="60000", user_id="guest", **kept)
        await queue.set_aside("events", await self.take(queue, 1), error="no")
        [(properties, body)] = rabbitmq.drain(f"{name}.batchsender.failed")
        assert {key: getattr(properties, key) for key in kept} == kept
        assert (body, properties.expiration) == (b"a,b", None)

    async def test_headers_that_the_broker_adds_are_not_the_users(
        self, queue, rabbitmq, name, publish
    ):
        added = {"x-acquired-count": 1, "x-death": [{"count": 1}], "x-first-death-queue": "q"}
        publish("a", rabbitmq.declare(name), headers={"x-mine": 1, **added})
        assert (await self.take(queue, 1))[0].headers == {"x-mine": 1}

    async def test_absurd_numbers_stop_nothing(self, queue, rabbitmq, name, publish):
        rabbitmq.declare(name)
        for note in {"attempts": -1}, {"attempts": 2**62}, {"priority": 101}, {"due-at": "now"}:
            headers = {f"batchsender-{field}": value for field, value in note.items()}
            publish("odd", headers={"batchsender-version": 1, **headers})
        await queue.publish(["fine"], "events")
        self.assert_same(await self.take(queue, 1), ["fine"])
        failed = await queue.peek("events", "failed")
        assert [(each.body, "damaged" in each.last_error) for each in failed] == [
            (b"odd", True)
        ] * 4

    async def test_a_release_sends_no_second_carbon_copy(self, queue, rabbitmq, name, publish):
        other = rabbitmq.declare()
        publish("a", rabbitmq.declare(name), headers={"CC": [other]})
        await queue.release("events", await self.take(queue, 1))
        assert (await self.take(queue, 1))[0].headers == {"CC": [other]}
        assert rabbitmq.bodies(other) == [b"a"]

    async def test_headers_that_fill_a_frame_can_be_set_aside(self, queue, rabbitmq, name, publish):
        headers = {"large": "x" * 131_000}
        publish(b"\xff", rabbitmq.declare(name), headers=headers)
        await queue.set_aside("events", await self.take(queue, 1), error="é" * 500)
        await queue.retry("events")
        [each] = await self.take(queue, 1)
        assert (each.body, each.headers, each.last_error) == (b"\xff", headers, "é" * 500)

    async def test_headers_that_cannot_be_read_are_set_aside(self, queue, rabbitmq, name, publish):
        publish("a", rabbitmq.declare(name), headers={b"\xff": 1})
        assert await queue.lease("events") == []
        [(properties, body)] = rabbitmq.drain(f"{name}.batchsender.failed")
        table = struct.pack(">IB2sI", 7, 1, b"\xffI", 1)
        assert (body, properties.headers) == (b"a", {"batchsender-unread-headers": table})

    async def test_format_1_opens_whole(self, queue, rabbitmq, name, publish):
        expires_at = int(time.time()) + 3600
        headers = {
            "h": 1,
            "batchsender-version": 1,
            "batchsender-key": "k",
            "batchsender-attempts": 2,
            "batchsender-last-error": "no",
            "batchsender-due-at": 1000,
            "batchsender-expires-at": expires_at,
        }
        for suffix in ("", ".batchsender.again", ".batchsender.failed"):
            target = rabbitmq.declare(name + suffix)
            publish("[1]", target, message_id="m", content_type="application/json", headers=headers)
        await self.has_length(queue, 2, 0, 1)
        for each in await self.take(queue, 2):
            assert (each.id, each.payload, each.key, each.headers) == ("m", [1], "k", {"h": 1})
            assert (each.attempts, each.last_error) == (3, "no")
            assert (each.due_at, each.expires_at) == (1000, expires_at)
        assert await queue.retry("events") == ["m"]

    @pytest.mark.parametrize(("version", "attempts"), [(2, 1), (1, "many")])
    async def test_a_newer_or_damaged_format_is_set_aside_as_it_is(
        self, queue, rabbitmq, name, publish, version, attempts
    ):
        headers = {"batchsender-version": version, "batchsender-attempts": attempts}
        publish("a", rabbitmq.declare(name), headers=headers)
        assert await queue.lease("events") == []
        [(properties, body)] = rabbitmq.drain(f"{name}.batchsender.failed")
        assert (body, properties.headers) == (b"a", headers)


class TestLeases(OnRabbitMQ):
    @pytest.mark.parametrize(
        "arguments", [{}, {"x_queue_type": "quorum", "x_delivery_limit": 1}], ids=str
    )
    async def test_each_death_counts_and_none_reaches_a_delivery_limit(
        self, queue, connect, rabbitmq, name, arguments
    ):
        rabbitmq.declare(name, **arguments)
        rabbitmq.declare(f"{name}.batchsender.again", **arguments)
        await queue.publish(["a"], "events")
        for attempt in range(1, 5):
            async with connect() as doomed:
                [each] = await self.take(doomed, 1)
            assert (each.attempts, each.headers) == (attempt, None)
        assert each.deaths == 3

    async def test_looking_at_the_failed_keeps_their_order_and_reaches_no_delivery_limit(
        self, queue, rabbitmq, name
    ):
        rabbitmq.declare(f"{name}.batchsender.failed", x_queue_type="quorum", x_delivery_limit=1)
        ids = await queue.publish(range(210), "events")
        await queue.set_aside("events", await self.take(queue, 210))
        for position in (205, 3):
            assert [each.id for each in await queue.peek("events", "failed", 1, 3)] == ids[1:3]
            assert await queue.retry("events", [ids[position]]) == [ids[position]]
            del ids[position]
        await self.has_length(queue, 2, 0, 208)
        assert await queue.retry("events") == ids

    async def test_acknowledgements_reach_a_quorum_queue_before_a_close(
        self, queue, connect, rabbitmq, name
    ):
        rabbitmq.declare(name, x_queue_type="quorum")
        await queue.publish(range(203), "events")
        async with connect() as brief:
            await brief.acknowledge("events", await self.take(brief, 200))
        rest = await self.take(queue, 3)
        assert [(each.payload, each.attempts) for each in rest] == [(200, 1), (201, 1), (202, 1)]
        await self.has_length(queue, 0, 3, 0)

    async def test_the_helpers_of_a_quorum_queue_are_quorum_queues(self, queue, rabbitmq, name):
        rabbitmq.declare(name, x_queue_type="quorum")
        for priority in -1, 0, 1:
            await queue.publish([priority], "events", priority=priority)
        self.assert_same(await self.take(queue, 3), [1, 0, -1])
        for role in "again", "failed", "high", "low":
            with pytest.raises(pika.exceptions.ChannelClosedByBroker, match=r"current.*quorum"):
                rabbitmq.declare(f"{name}.batchsender.{role}", x_queue_type="classic")

    async def test_silent_connections_are_replaced_and_their_leases_kept(
        self, queue, rabbitmq, prefix
    ):
        await queue.publish(range(2), "events")
        async with Proxy(rabbitmq.port) as proxy:
            url = rabbitmq.url.replace(str(rabbitmq.port), str(proxy.port))
            async with open_queue(url, prefix=prefix) as cut_off:
                leased = await self.take(cut_off, 1)
                proxy.stall()
                assert await cut_off.extend("events", leased, timeout=0.2) == []
                with pytest.raises(QueueError, match="no answer"):
                    await cut_off.set_aside("events", leased, timeout=0.2)
                self.assert_same(await cut_off.lease("events"), [1])
                proxy.resume()
                await cut_off.set_aside("events", leased)
                await self.has_length(queue, 0, 1, 1)

    async def test_a_lease_that_ran_out_while_the_loop_was_blocked_can_be_renewed(self, queue):
        await queue.publish(["a"], "events")
        leased = await self.take(queue, 1, seconds=0.1)
        time.sleep(0.7)
        await anyio.sleep(0.01)
        assert await queue.extend("events", leased) == []
        assert await queue.lease("events") == []

    async def test_no_more_is_taken_than_was_asked_for(self, queue, rabbitmq, name):
        await queue.publish(range(10), "events")
        self.assert_same(await queue.lease("events", 4), [0, 1, 2, 3])
        assert len(rabbitmq.drain(name)) == 6

    async def test_a_lease_that_is_cancelled_at_any_step_runs_out(self, queue):
        await queue.publish(range(3), "events")
        await queue.acknowledge("events", await self.take(queue, 1))
        for steps in range(60):
            leasing = asyncio.create_task(queue.lease("events", 2, 0.05))
            for _ in range(steps):
                await asyncio.sleep(0)
            leasing.cancel()
            await asyncio.wait([leasing])
        assert {each.payload for each in await self.take(queue, 2)} == {1, 2}

    async def test_a_lease_that_outlasts_the_consumer_timeout_says_so(
        self, queue, rabbitmq, caplog
    ):
        def set_timeouts(consumer, tick):
            settings = f"[{{consumer_timeout, {consumer}}}, {{channel_tick_interval, {tick}}}]"
            rabbitmq.control("eval", f"application:set_env([{{rabbit, {settings}}}]).")

        await queue.publish(["a"], "events")
        set_timeouts(300, 100)
        try:
            leased = await self.take(queue, 1)
        finally:
            set_timeouts(1_800_000, 60_000)
        with anyio.fail_after(30):
            while await queue.extend("events", leased) != leased:
                await anyio.sleep(0.05)
        assert "outlasted the broker's consumer_timeout" in caplog.text
        assert (await self.take(queue, 1))[0].attempts == 2

    async def test_a_release_works_when_the_queue_is_full(self, queue, rabbitmq, name):
        rabbitmq.declare(name, x_max_length=1, x_overflow="reject-publish")
        await queue.publish(["a"], "events")
        leased = await self.take(queue, 1)
        await queue.publish(["b"], "events")
        await queue.release("events", leased)
        self.assert_same(await self.take(queue, 2), ["a", "b"])

    async def test_a_message_stays_where_it_was_until_its_copy_is_stored(
        self, queue, connect, rabbitmq, name
    ):
        rabbitmq.declare(f"{name}.batchsender.failed", x_max_length=0, x_overflow="reject-publish")
        await queue.publish(["a"], "events")
        async with connect() as other:
            with pytest.raises(QueueError, match="nack"):
                await other.set_aside("events", await self.take(other, 1))
        self.assert_same(await self.take(queue, 1), ["a"])

    async def test_a_queue_is_drained_during_a_memory_alarm(self, queue, connect, rabbitmq):
        await queue.publish(range(6), "events")
        async with connect() as doomed:
            await self.take(doomed, 4)
        await anyio.to_thread.run_sync(rabbitmq.raise_memory_alarm)
        try:
            leased = [(await self.take(queue, 1))[0] for _ in range(3)]
            await queue.acknowledge("events", leased)
        finally:
            await anyio.to_thread.run_sync(rabbitmq.clear_memory_alarm)
        leased += await self.take(queue, 3)
        assert sorted(each.payload for each in leased) == list(range(6))

    async def test_a_deleted_queue_is_made_again(self, queue, rabbitmq, name):
        assert await queue.lease("events") == []
        with rabbitmq.channel() as channel:
            channel.queue_delete(name)
        with pytest.raises(QueueError, match="NOT_FOUND"):
            await queue.lease("events")
        assert await queue.lease("events") == []
        assert rabbitmq.drain(name) == []


class TestDelays(OnRabbitMQ):
    async def test_a_delay_needs_no_worker_and_is_never_short(self, queue, rabbitmq, name):
        began = time.time()
        for delay in (1.2, 0.6):
            await queue.publish([delay], "events", delay=delay)
        with rabbitmq.channel() as channel:
            deliveries = channel.consume(name, auto_ack=True, inactivity_timeout=20)
            arrivals = [(float(next(deliveries)[2]), time.time() - began) for _ in range(2)]
        assert sorted(delay for delay, _ in arrivals) == [0.6, 1.2]
        assert all(waited >= delay for delay, waited in arrivals)

    async def test_a_priority_outlasts_a_delay(self, queue):
        for priority in -1, 0, 1, 2:
            await queue.publish([priority], "events", priority=priority, delay=0.2)
        await anyio.sleep(0.6)
        await self.has_length(queue, 4, 0, 0)
        leased = await self.take(queue, 4)
        self.assert_same(leased, [2, 1, 0, -1])
        assert [(each.priority, each.headers) for each in leased[:2]] == [(2, None), (1, None)]

    async def test_waiting_leaves_no_trace_and_can_be_repeated(self, queue):
        await queue.publish(["a"], "events", headers={"h": 1}, delay=0.2)
        for attempt in (1, 2, 3):
            [each] = await self.take(queue, 1)
            assert (each.attempts, each.headers) == (attempt, {"h": 1})
            await queue.release("events", [each], delay=0.2)


class TestTheRest(OnRabbitMQ):
    async def test_a_worker_with_no_named_channel_is_told_to_name_them(self, queue):
        worker = Worker(queue)
        worker.add_message_handler(FakeHandler())
        with pytest.raises(Unsupported, match="name the channels"):
            await worker.run()

    async def test_a_restart_reaches_a_worker_that_was_cut_off(self, queue, rabbitmq, prefix):
        async with Proxy(rabbitmq.port) as proxy:
            url = rabbitmq.url.replace(str(rabbitmq.port), str(proxy.port))
            async with open_queue(url, prefix=prefix) as cut_off:
                assert await cut_off.restart_mark() is None
                proxy.cut()
                await queue.request_restart()
                assert await cut_off.restart_mark() is not None

    async def test_a_prefix_that_only_a_worker_has_used_exists(self, queue):
        assert [await queue.exists(), await queue.exists()] == [False, False]
        await queue.restart_mark()
        assert await queue.exists()

    async def test_looking_makes_no_queue(self, queue, rabbitmq, name):
        assert await queue.length("events") == Length(0, None, 0)
        assert await queue.peek("events", "failed") == []
        assert await queue.find("events", "failed", "m") is None
        assert await queue.delete("events", "failed", "m") == 0
        assert await queue.retry("events", ["m"]) == []
        assert await queue.purge_failed("events") == 0
        for each in name, f"{name}.batchsender.failed":
            with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="NOT_FOUND"):
                rabbitmq.drain(each)

    async def test_a_refused_declaration_is_reported_in_the_brokers_words(self, rabbitmq, prefix):
        vhost = f'<<"{prefix}">>'
        rabbitmq.control(
            "eval",
            f'rabbit_vhost:add({vhost}, <<"t">>), '
            f'rabbit_auth_backend_internal:set_permissions(<<"guest">>, {vhost}, '
            '<<".*">>, <<".*">>, <<".*">>, <<"t">>), '
            f'rabbit_vhost_limit:set({vhost}, [{{<<"max-queues">>, 0}}], <<"t">>).',
        )
        async with open_queue(rabbitmq.url + prefix) as queue:
            with pytest.raises(QueueError, match=r"queue limit.*reached"):
                await queue.publish(["a"], "events")
            with pytest.raises(QueueError, match=r"queue limit.*reached"):
                await queue.lease("events")
        sender = QueueMessageSender()
        handler = RabbitMQHandler(rabbitmq.url + prefix, declare=True, routing_key=lambda _: "a")
        sender.add_message_handler(handler)
        await sender.start()
        sender.enqueue("a", "events")
        with anyio.fail_after(10):
            while "queue limit" not in str(sender.health().channels["events"].last_error):
                await anyio.sleep(0.02)
        with pytest.raises(UndeliveredError):
            await sender.aclose(timeout=0.01)

    async def test_tls(self, rabbitmq, prefix):
        url = f"amqps://guest:guest@127.0.0.1:{rabbitmq.tls_port}/"
        context = ssl.create_default_context(cafile=rabbitmq.ca_file)
        async with open_queue(url, prefix=prefix, ssl_context=context) as queue:
            await queue.publish(["a"], "events")
            self.assert_same(await self.take(queue, 1), ["a"])
        async with open_queue(url) as distrustful:
            with pytest.raises(QueueError, match="CERTIFICATE_VERIFY_FAILED"):
                await distrustful.lease("events")

    async def test_a_wrong_password_is_not_shown(self, url):
        async with open_queue(url.replace(":guest@", ":hunter2@")) as queue:
            with pytest.raises(QueueError, match="ACCESS_REFUSED") as caught:
                await queue.lease("events")
        assert "hunter2" not in str(caught.value)

    def test_a_bad_url_is_not_shown(self):
        with pytest.raises(ConfigurationError, match="percent-encoded") as caught:
            open_queue("amqp://me:hunter2/x@127.0.0.1/")
        assert "hunter2" not in str(caught.value)

    @pytest.mark.parametrize("channel", ["amq.a", "a.batchsender.failed", "a" * 101, "é"])
    async def test_a_name_that_cannot_work_is_refused(self, url, channel):
        with pytest.raises(InvalidMessage, match="no name for a RabbitMQ queue"):
            await open_queue(url).publish(["a"], channel)

    @pytest.mark.parametrize(
        "header", ["CC", "batchsender-attempts", "batchsender-wait-3", "x-death"]
    )
    async def test_a_header_with_a_meaning_is_refused(self, queue, header):
        with pytest.raises(InvalidMessage, match="use another name"):
            await queue.publish(["a"], "events", headers={header: 1})

    async def test_too_large_a_message_is_refused(self, queue, connect):
        with pytest.raises(MessageTooLarge):
            await connect(max_message_bytes=10_000).publish(["x" * 10_000], "events")
        with pytest.raises(MessageTooLarge):
            await queue.publish(["a"], "events", key="k" * 130_000)
        with pytest.raises(QueueError, match="limit of 1048576 bytes"):  # So the client took it.
            await queue.publish(["x" * (16 * 2**20 - 7000)], "events")
