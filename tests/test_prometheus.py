import subprocess

import anyio
import pytest
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest

from batchsender import QueueMessageSender
from batchsender.prometheus import register, unregister

from .core.test_stats import mixed_traffic
from .support.helpers import make_sender
from .support.processes import require

pytestmark = pytest.mark.anyio


@pytest.fixture
def registry():
    return CollectorRegistry()


def read(registry, name, channel, sender="default", **labels):
    labels = {"sender": sender, "channel": channel, **labels}
    return registry.get_sample_value(f"batchsender_{name}", labels)


def samples(registry, name):
    found = (sample for metric in registry.collect() for sample in metric.samples)
    return {s.labels["channel"]: s.value for s in found if s.name == f"batchsender_{name}"}


async def test_counters_and_gauges_show_the_stats(sink, registry):
    async with make_sender(sink, max_pending=3) as sender:
        register(sender, registry)
        await mixed_traffic(sender, sink)
        counters = ["enqueued", "sent", "failed", "retried", "refused"]
        assert [read(registry, f"messages_{c}_total", "orders") for c in counters] == [
            3,
            2,
            1,
            1,
            1,
        ]
        gauges = ["pending_messages", "pending_bytes", "oldest_pending_seconds", "active_workers"]
        assert [read(registry, gauge, "clicks") for gauge in gauges] == pytest.approx([1, 7, 2, 1])


async def test_histograms_show_batch_size_handler_time_and_delivery_time(sink, registry):
    sink.delay = 2
    async with make_sender(sink, linger=1) as sender:
        register(sender, registry)
        sender.enqueue_many(range(7), "orders")
        await anyio.sleep(5)
    buckets = [
        read(registry, "batch_size_messages_bucket", "orders", le=le) for le in ("5.0", "10.0")
    ]
    assert buckets == [0, 1]
    assert read(registry, "handler_duration_seconds_sum", "orders") == pytest.approx(2)
    assert read(registry, "delivery_duration_seconds_sum", "orders") == pytest.approx(3)


async def test_promtool_finds_nothing_to_complain_of(sink, registry):
    async with make_sender(sink, max_pending=3) as sender:
        register(sender, registry)
        await mixed_traffic(sender, sink)
        sender.enqueue(1, 'an "odd"\\\nname \ud800')
        text = generate_latest(registry)
    check = subprocess.run(
        [require("promtool"), "check", "metrics"], input=text, capture_output=True
    )
    assert text.count(b"# TYPE batchsender_") == 17
    assert (check.returncode, check.stdout, check.stderr) == (0, b"", b"")


async def test_senders_that_share_a_name_are_summed(sink, registry):
    for name in ["web", "web", "batch"]:
        async with QueueMessageSender(name=name) as sender:
            register(sender, registry)
            register(sender, registry)
            sender.add_message_handler(sink)
            sender.enqueue(1, "orders")
    assert read(registry, "messages_sent_total", "orders", "web") == 2
    assert read(registry, "batch_size_messages_count", "orders", "web") == 2
    assert read(registry, "messages_sent_total", "orders", "batch") == 1


async def test_past_100_channels_one_label_takes_the_rest_and_no_counter_resets(sink, registry):
    async with make_sender(sink, max_channels=10) as sender:
        register(sender, registry)
        for number in [*range(150), 0]:
            await sender.send(1, f"channel-{number}")
    sent = samples(registry, "messages_sent_total")
    assert (len(sent), sent["channel-0"], sent["channel-99"], sent["_other"]) == (101, 2, 1, 50)


def test_the_default_registry_is_used_until_unregister(sink):
    sender = make_sender(sink)
    sender.enqueue(1, "orders")
    register(sender)
    assert read(REGISTRY, "pending_messages", "orders") == 1
    unregister(sender)
    assert read(REGISTRY, "pending_messages", "orders") is None
