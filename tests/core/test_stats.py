import anyio
import pytest

from batchsender import BufferFull

from ..support.helpers import make_sender

pytestmark = pytest.mark.anyio


def counts(stats):
    return stats.enqueued, stats.sent, stats.failed, stats.pending, stats.retried, stats.refused


async def mixed_traffic(sender, sink):
    sink.fail("retried")
    sink.reject("rejected")
    sender.enqueue_many(["sent", "retried", "rejected"], "orders")
    with pytest.raises(BufferFull):
        sender.enqueue("refused", "orders")
    await sender.wait_for_idle()
    sink.delay = 5
    sender.enqueue("pending", "clicks")
    await anyio.sleep(2)


async def test_stats_count_in_total_and_by_channel(sink):
    async with make_sender(sink, max_pending=3) as sender:
        await mixed_traffic(sender, sink)
        stats = sender.stats()
    assert counts(stats) == (4, 2, 1, 1, 1, 1)
    assert counts(stats.channels["orders"]) == (3, 2, 1, 0, 1, 1)
    assert counts(stats.channels["clicks"]) == (1, 0, 0, 1, 0, 0)
    assert (stats.pending_bytes, stats.active_workers) == (7, 1)
    assert stats.oldest_pending_seconds == pytest.approx(2)


@pytest.mark.parametrize(("enabled", "expected"), [(True, (2, 4, 1, 1)), (False, (0, 0, 0, 1))])
async def test_the_count_properties(sink, enabled, expected):
    async with make_sender(sink, max_pending=3, statistics_enabled=enabled) as sender:
        await mixed_traffic(sender, sink)
        assert expected == (
            sender.sent_message_count,
            sender.enqueued_message_count,
            sender.failed_message_count,
            sender.pending_message_count,
        )
        assert counts(sender.stats()) == (4, 2, 1, 1, 1, 1)


def test_a_snapshot_is_frozen(sink):
    sender = make_sender(sink)
    sender.enqueue(1, "orders")
    stats = sender.stats()
    sender.enqueue(2, "orders")
    assert stats.enqueued == stats.channels["orders"].enqueued == 1
    with pytest.raises(AttributeError):
        stats.sent = 1
    with pytest.raises(TypeError):
        stats.channels["new"] = stats
