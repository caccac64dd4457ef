"""Throttling, order and aggregation, against a simulated Kinesis in virtual time."""

import asyncio
import logging
import random

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchsender import RetryPolicy
from batchsender.handlers.kinesis import KinesisHandler

from ..support.helpers import Stopwatch, asyncio_only, backends, make_sender
from ..support.kinesis import client_options
from ..support.simulated_kinesis import THROTTLED, Refusal, SimulatedKinesis, read_as_kcl, unpack
from ..support.virtual_time import VirtualTimeLoop

pytestmark = pytest.mark.anyio

either_way = pytest.mark.parametrize("aggregate", [False, True], ids=["plain", "aggregated"])


def sender_to(kinesis, aggregate=False, **options):
    handler = KinesisHandler("stream", aggregate=aggregate, **kinesis.options)
    return make_sender(handler, **{"shutdown_timeout": 120, **options})


def enqueue_keyed(sender, numbers, keys=1000):
    for number in numbers:
        sender.enqueue(number, "clicks", key=f"key-{number % keys}")


@asyncio_only
class TestThrottling:
    @pytest.mark.parametrize("limit", ["bucket", "fixed", "sliding"])
    @pytest.mark.parametrize(("size", "capacity"), [(200, 1000), (10_000, 1_000_000 / 10_028)])
    async def test_it_reaches_90_percent_of_capacity_with_few_records_throttled(
        self, limit, size, capacity
    ):
        kinesis = SimulatedKinesis(limit=limit)
        count = int(capacity * 25)
        async with sender_to(kinesis) as sender:
            watch = Stopwatch()
            sender.enqueue_many([bytes(size)] * count, "clicks")
        assert sum(len(shard.records) for shard in kinesis.shards) == count
        assert 25 / watch.seconds >= 0.9
        assert kinesis.throttled / kinesis.offered < 0.1

    async def test_the_pace_follows_a_capacity_that_falls_and_rises(self):
        async def rate_and_waste():
            await anyio.sleep(12)
            sent, throttled = sender.sent_message_count, kinesis.throttled
            await anyio.sleep(10)
            sent, throttled = sender.sent_message_count - sent, kinesis.throttled - throttled
            return sent / 10, throttled / (sent + throttled)

        kinesis = SimulatedKinesis(limit="bucket", share=0.3)
        async with sender_to(kinesis) as sender:
            sender.enqueue_many(range(30_000), "clicks")
            for share in (0.3, 1):
                kinesis.shards[0].limit.share = share
                rate, waste = await rate_and_waste()
                assert rate >= 900 * share and waste < 0.1

    @pytest.mark.parametrize(
        ("aggregate", "trait", "value"),
        [
            (False, "page_size", 3),
            (False, "denied", {"ListShards", "DescribeStreamSummary"}),
            (False, "names_throttled_shards", False),
            (False, "throttles_whole_requests", True),
            (True, "throttles_whole_requests", True),
        ],
    )
    async def test_a_hot_shard_slows_only_its_own_messages(self, aggregate, trait, value):
        kinesis = SimulatedKinesis(shards=4)
        setattr(kinesis, trait, value)
        hot, watch = kinesis.shard_of("hot"), Stopwatch()
        kinesis.entry_error = lambda s, _: THROTTLED if s is hot and watch.seconds < 5 else None
        others = [key for key in map(str, range(2000)) if kinesis.shard_of(key) is not hot][:1000]
        async with sender_to(kinesis, aggregate) as sender:
            for number in range(5000):
                sender.enqueue(number, "clicks", key="hot")
            sender.enqueue(-1, "clicks", key=others[0])
            await anyio.sleep(2)
            for number, key in enumerate(others, 5000):
                sender.enqueue(number, "clicks", key=key)
            await anyio.sleep(0.1)
            assert sorted(kinesis.numbers()) == [-1, *range(5000, 6000)]
        assert sorted(kinesis.numbers()) == list(range(-1, 6000))
        assert kinesis.throttled < 1000
        assert watch.seconds < 12

    async def test_without_a_map_or_a_named_shard_all_still_arrive(self):
        kinesis = SimulatedKinesis(shards=2, limit="bucket")
        kinesis.denied, kinesis.names_throttled_shards = {"ListShards"}, False
        async with sender_to(kinesis) as sender:
            sender.enqueue_many(range(6000), "clicks")
        assert sorted(kinesis.numbers()) == list(range(6000))
        assert kinesis.calls["ListShards"] == 1

    async def test_a_burst_to_a_large_stream_soon_uses_every_worker(self):
        kinesis = SimulatedKinesis(shards=100, latency=0.5)
        async with sender_to(kinesis) as sender:
            sender.enqueue_many(range(20_000), "clicks")
            await anyio.sleep(0.1)
            assert kinesis.calls["PutRecords"] == 1
            await anyio.sleep(0.6)
            before = kinesis.calls["PutRecords"]
            await anyio.sleep(0.5)
            assert kinesis.calls["PutRecords"] - before == 8

    @either_way
    async def test_channels_that_share_a_stream_share_its_pace(self, aggregate):
        kinesis = SimulatedKinesis(limit="bucket")
        async with sender_to(kinesis, aggregate, shutdown_timeout=12) as sender:
            for channel in ("clicks", "views"):
                sender.enqueue_many([bytes(950)] * 5000, channel)
        assert sender.sent_message_count == 10_000
        assert sender.stats().retried < 1500

    async def test_a_close_forgets_how_slow_a_shard_was(self):
        kinesis = SimulatedKinesis()
        kinesis.entry_error = lambda *_: THROTTLED if kinesis.offered % 2 else None
        async with sender_to(kinesis, shutdown_timeout=10) as sender:
            sender.enqueue_many([bytes(50_000)] * 150, "clicks")
            await anyio.sleep(40)
            assert sender.pending_message_count > 50
            kinesis.entry_error = lambda *_: None
        assert sender.sent_message_count == 150

    async def test_a_listing_that_hangs_is_not_asked_for_again_and_again(self):
        kinesis = SimulatedKinesis(limit="bucket")
        kinesis.delays["ListShards"] = 100
        async with sender_to(kinesis, handler_timeout=1) as sender:
            sender.enqueue_many(range(3000), "clicks")
        assert set(kinesis.numbers()) == set(range(3000))
        assert kinesis.calls["ListShards"] == 1

    async def test_plain_sending_asks_for_no_map_until_it_is_throttled(self):
        kinesis = SimulatedKinesis(shards=2)
        async with sender_to(kinesis) as sender:
            sender.enqueue_many(range(2000), "clicks")
        assert set(kinesis.calls) == {"PutRecords"}

    @pytest.mark.parametrize("denied", [set(), {"ListShards"}])
    async def test_the_pace_picks_up_after_a_hot_shard_is_split(self, denied):
        kinesis = SimulatedKinesis(limit="bucket")
        kinesis.denied = denied
        async with sender_to(kinesis) as sender:
            sender.enqueue_many(range(36_000), "clicks")
            await anyio.sleep(2)
            kinesis.split(0)
            await anyio.sleep(12)
            before = sender.sent_message_count
            await anyio.sleep(5)
            assert sender.sent_message_count - before >= 0.9 * 2000 * 5
        assert sorted(kinesis.numbers()) == list(range(36_000))

    @pytest.mark.parametrize("denied", [set(), {"ListShards"}])
    async def test_a_stream_that_ignores_keys_is_not_held_to_one_shards_pace(self, denied):
        kinesis = SimulatedKinesis(shards=4, limit="bucket")
        kinesis.ignores_keys, kinesis.denied = True, denied
        async with sender_to(kinesis) as sender:
            watch = Stopwatch()
            sender.enqueue_many(range(20_000), "clicks")
        assert sorted(kinesis.numbers()) == list(range(20_000))
        assert watch.seconds < 12
        assert kinesis.calls["ListShards"] == 1

    @pytest.mark.parametrize("whole_requests", [False, True])
    async def test_there_is_no_retry_storm_when_everything_is_throttled(
        self, caplog, whole_requests
    ):
        kinesis = SimulatedKinesis(shards=8)
        kinesis.entry_error = lambda *_: THROTTLED
        kinesis.throttles_whole_requests = whole_requests
        async with sender_to(kinesis) as sender:
            sender.enqueue_many(range(50_000), "clicks")
            await anyio.sleep(3)
            assert kinesis.calls["PutRecords"] <= 30
            kinesis.entry_error = lambda *_: None
        assert sender.sent_message_count == 50_000
        assert len(caplog.records) <= 3

    async def test_an_outage_while_paced_backs_off_like_any_other(self):
        kinesis = SimulatedKinesis(limit="bucket")
        async with sender_to(kinesis) as sender:
            sender.enqueue_many(range(8000), "clicks")
            await anyio.sleep(2)
            kinesis.denied, before = {"PutRecords"}, kinesis.calls["PutRecords"]
            await anyio.sleep(30)
            assert kinesis.calls["PutRecords"] - before < 40
            kinesis.denied = set()
        assert sorted(kinesis.numbers()) == list(range(8000))

    async def test_waiting_for_a_turn_is_no_attempt_and_being_throttled_is(self, dead_letters):
        kinesis = SimulatedKinesis()
        kinesis.entry_error = lambda *_: THROTTLED
        retry = RetryPolicy(max_attempts=3)
        async with sender_to(kinesis, retry=retry, on_failure=dead_letters) as sender:
            for number in range(5):
                sender.enqueue(number, "clicks")
                await anyio.sleep(0.05)
        assert (kinesis.offered, sender.stats().retried) == (15, 10)
        assert [message.retry_count for message in dead_letters.messages] == [2] * 5
        assert THROTTLED in dead_letters.messages[0].last_error

    async def test_a_close_hands_back_what_waits_for_its_turn(self, dead_letters):
        kinesis = SimulatedKinesis(limit="bucket")
        async with sender_to(kinesis, on_failure=dead_letters, shutdown_timeout=2) as sender:
            sender.enqueue_many(range(10_000), "clicks")
        assert {*kinesis.numbers(), *map(int, dead_letters.payloads)} == set(range(10_000))
        assert len(dead_letters.messages) > 5000

    async def test_a_throttled_stream_serves_as_on_failure(self, sink):
        kinesis = SimulatedKinesis(limit="bucket")
        sink.hang(times=None)
        dead_letters = KinesisHandler("stream", **kinesis.options)
        async with make_sender(sink, on_failure=dead_letters) as sender:
            sender.enqueue_many(range(3000), "clicks")
        assert sorted(kinesis.numbers()) == list(range(3000))


@asyncio_only
class TestOrder:
    @either_way
    @pytest.mark.parametrize("code", [THROTTLED, "InternalFailure"])
    async def test_one_key_keeps_its_order_when_even_positions_fail_once(self, aggregate, code):
        def fail_evens_once(shard, record):
            due = {int(data) for _, data in unpack(record)} & failing
            failing.difference_update(due)
            return code if due else None

        kinesis, failing = SimulatedKinesis(), {0, 2, 4, 6, 8}
        kinesis.entry_error = fail_evens_once
        async with sender_to(kinesis, aggregate, ordered=True, requests_per_worker=3) as sender:
            enqueue_keyed(sender, range(10), keys=1)
        assert (kinesis.numbers(), failing) == (list(range(10)), set())

    async def test_a_split_batch_keeps_its_order_when_its_first_half_is_throttled(self):
        def refuse_twice_then_throttle(shard, record):
            if kinesis.offered <= 2:
                raise Refusal("ValidationException")
            return THROTTLED if kinesis.offered == 3 else None

        kinesis = SimulatedKinesis()
        kinesis.entry_error = refuse_twice_then_throttle
        async with sender_to(kinesis, True, ordered=True) as sender:
            enqueue_keyed(sender, range(10), keys=1)
        assert kinesis.numbers() == list(range(10))

    async def test_a_keys_aggregate_shrinks_to_what_a_busy_shard_can_take(self):
        kinesis = SimulatedKinesis(limit="bucket", share=0.3)
        async with sender_to(kinesis, True, ordered=True, shutdown_timeout=10) as sender:
            for number in range(1000):
                sender.enqueue(str(number).rjust(1000), "clicks", key="one")
        assert kinesis.numbers() == list(range(1000))

    async def test_keys_still_share_a_request(self):
        kinesis = SimulatedKinesis(shards=2)
        async with sender_to(kinesis, ordered=True) as sender:
            enqueue_keyed(sender, range(300), keys=100)
        assert list(map(len, kinesis.requests)) == [100, 100, 100]

    async def test_aggregated_one_key_moves_a_whole_batch_at_a_time(self):
        kinesis = SimulatedKinesis(shards=2)
        async with sender_to(kinesis, True, ordered=True) as sender:
            enqueue_keyed(sender, range(1000), keys=1)
        assert list(map(len, kinesis.requests)) == [1, 1]
        assert kinesis.numbers() == list(range(1000))


@settings(max_examples=settings.default.max_examples // 5)
@given(
    aggregate=st.booleans(),
    ordered=st.booleans(),
    keys=st.sampled_from([1, 5, 200]),
    size=st.sampled_from([8, 40_000]),
    batch=st.sampled_from([7, 500]),
    seed=st.integers(0, 1000),
)
def test_random_faults_and_resharding_lose_nothing_and_keep_order(
    aggregate, ordered, keys, size, batch, seed
):
    async def main():
        sender = sender_to(
            kinesis, aggregate, ordered=ordered, requests_per_worker=batch, shutdown_timeout=3000
        )
        async with sender:
            for number in range(120):
                sender.enqueue(str(number).rjust(size), "clicks", key=str(chance.randrange(keys)))
                kinesis.denied = {"PutRecords"} if chance.random() < 0.1 else set()
                await asyncio.sleep(chance.choice([0, 0, 0, 0.01, 0.2]))
                if number % 40 == 20:
                    kinesis.split(
                        chance.choice([n for n, s in enumerate(kinesis.shards) if s.is_open])
                    )
            kinesis.denied = set()

    chance, kinesis = random.Random(seed), SimulatedKinesis(shards=2)
    kinesis.entry_error = lambda *_: chance.choice([None] * 5 + [THROTTLED, "InternalFailure"])
    logging.disable(logging.WARNING)
    try:
        anyio.run(main, backend_options={"loop_factory": VirtualTimeLoop})
    finally:
        logging.disable(logging.NOTSET)
    assert sorted(kinesis.numbers()) == list(range(120))
    for key in map(str, range(keys)) if ordered else ():
        numbers = [int(data) for each, data in kinesis.messages() if each == key]
        assert numbers == sorted(numbers)


@asyncio_only
class TestAggregation:
    async def test_a_batch_becomes_one_record_for_each_shard(self):
        kinesis = SimulatedKinesis(shards=5)
        kinesis.page_size = 2
        async with sender_to(kinesis, True) as sender:
            enqueue_keyed(sender, range(500))
        assert [len(shard.records) for shard in kinesis.shards] == [1] * 5
        assert sorted(kinesis.messages()) == sorted((f"key-{n}", b"%d" % n) for n in range(500))
        assert kinesis.calls == {"DescribeStreamSummary": 1, "ListShards": 3, "PutRecords": 1}

    async def test_batches_without_keys_stay_whole_and_the_shards_take_turns(self):
        kinesis = SimulatedKinesis(shards=5)
        async with sender_to(kinesis, True) as sender:
            sender.enqueue_many(range(5000), "clicks")
        assert [len(shard.records) for shard in kinesis.shards] == [2] * 5
        assert sorted(kinesis.numbers()) == list(range(5000))

    async def test_messages_without_keys_fill_every_throttled_shard(self):
        kinesis = SimulatedKinesis(shards=3, limit="bucket")
        async with sender_to(kinesis, True) as sender:
            watch = Stopwatch()
            sender.enqueue_many([bytes(1000)] * 60_000, "clicks")
        assert sender.sent_message_count == 60_000
        assert 20 / watch.seconds >= 0.9
        assert sender.stats().retried < 6000

    async def test_a_message_alone_is_a_plain_record_even_at_the_size_limit(self):
        kinesis = SimulatedKinesis()
        async with sender_to(kinesis, True) as sender:
            sender.enqueue(bytes(2**20 - 1), "clicks", key="k")
        assert [record["Data"] for record in kinesis.shards[0].records] == [bytes(2**20 - 1)]

    @pytest.mark.parametrize("shards", [1, 700])
    async def test_long_keys_and_many_shards_stay_within_the_limits(self, shards):
        kinesis = SimulatedKinesis(shards)
        async with sender_to(kinesis, True, requests_per_worker=10_000) as sender:
            for number in range(3000):
                sender.enqueue(number, "clicks", key=str(number).rjust(256, "\U0001f600"))
        assert sorted(kinesis.numbers()) == list(range(3000))
        assert sender.stats().retried == 0

    async def test_a_reader_like_kcl_sees_every_message_through_splits_and_merges(self):
        kinesis = SimulatedKinesis(shards=2)
        changes = [lambda: kinesis.split(0), lambda: kinesis.merge(3, 1), lambda: kinesis.split(4)]
        async with sender_to(kinesis, True) as sender:
            for round_number, change in enumerate([lambda: None, *changes]):
                change()
                enqueue_keyed(sender, range(round_number * 2000, (round_number + 1) * 2000))
                await sender.wait_for_idle()
        assert sorted(kinesis.numbers()) == list(range(8000))
        assert sender.stats().retried > 0
        assert kinesis.calls["ListShards"] == 4

    @pytest.mark.parametrize("trouble", ["slow", "refused"])
    async def test_aggregates_wait_for_a_map_that_is_hard_to_get_after_a_split(self, trouble):
        kinesis = SimulatedKinesis()
        async with sender_to(kinesis, True) as sender:
            await sender.send(-1, "clicks")
            kinesis.split(0)
            kinesis.delays["ListShards"] = 5
            kinesis.denied = {"ListShards"} if trouble == "refused" else set()
            enqueue_keyed(sender, range(100))
            await anyio.sleep(60)
            kinesis.denied = set()
        assert sorted(kinesis.numbers()) == list(range(-1, 100))
        assert kinesis.calls["PutRecords"] == 3

    async def test_messages_without_keys_avoid_a_hot_shard(self):
        kinesis = SimulatedKinesis(shards=4)
        kinesis.entry_error = lambda shard, _: THROTTLED if shard is kinesis.shards[0] else None
        async with sender_to(kinesis, True) as sender:
            for number in range(40):
                sender.enqueue(number, "clicks")
                await anyio.sleep(0.5)
            assert sender.pending_message_count == 1
            kinesis.entry_error = lambda *_: None

    async def test_a_merge_sends_nothing_twice(self):
        kinesis = SimulatedKinesis(shards=2)
        async with sender_to(kinesis, True) as sender:
            await sender.send(-1, "clicks")
            kinesis.merge(0, 1)
            enqueue_keyed(sender, range(500))
        assert (len(kinesis.messages()), sender.stats().retried) == (501, 0)

    async def test_a_stream_made_again_with_other_shards_is_listed_again(self):
        kinesis = SimulatedKinesis(shards=1)
        async with sender_to(kinesis, True) as sender:
            await sender.send(-1, "clicks")
            await anyio.sleep(30)
            kinesis.recreate(2)
            keys = sorted(map(str, range(100)), key=lambda key: kinesis.shard_of(key).id)
            for key in keys:
                sender.enqueue(key, "clicks", key=key)
        assert sorted(kinesis.numbers()) == list(range(100))

    @pytest.mark.parametrize("from_the_start", [True, False])
    async def test_a_stream_that_ignores_keys_is_not_aggregated(self, from_the_start):
        kinesis = SimulatedKinesis(shards=3)
        kinesis.ignores_keys = from_the_start
        async with sender_to(kinesis, True, requests_per_worker=2000) as sender:
            await sender.send(-1, "clicks")
            kinesis.ignores_keys = True
            enqueue_keyed(sender, range(1200))
        assert set(kinesis.numbers()) == set(range(-1, 1200))
        assert all(len(unpack(record)) == 1 for record in kinesis.requests[-1])
        assert (sender.stats().retried == 0) is from_the_start

    @pytest.mark.parametrize("from_the_start", [True, False])
    async def test_aggregation_goes_on_while_the_summary_is_throttled(self, from_the_start):
        kinesis = SimulatedKinesis(shards=2)
        kinesis.limited = {"DescribeStreamSummary"} if from_the_start else set()
        async with sender_to(kinesis, True) as sender:
            await sender.send(-1, "clicks")
            await anyio.sleep(30)
            kinesis.limited = {"DescribeStreamSummary"}
            enqueue_keyed(sender, range(400))
        assert sorted(kinesis.numbers()) == list(range(-1, 400))
        assert (len(kinesis.requests[-1]), sender.stats().retried) == (2, 0)

    async def test_a_stream_that_ignores_keys_is_found_out_without_the_summary(self):
        kinesis = SimulatedKinesis(shards=3)
        kinesis.ignores_keys, kinesis.limited = True, {"DescribeStreamSummary"}
        async with sender_to(kinesis, True) as sender:
            enqueue_keyed(sender, range(1200))
        assert set(kinesis.numbers()) == set(range(1200))
        assert all(len(unpack(record)) == 1 for record in kinesis.requests[-1])

    async def test_an_old_map_serves_while_the_listing_is_throttled_and_is_then_renewed(self):
        kinesis = SimulatedKinesis(shards=2)
        async with sender_to(kinesis, True) as sender:
            await sender.send(-1, "clicks")
            await anyio.sleep(30)
            kinesis.limited = {"DescribeStreamSummary", "ListShards"}
            for number in range(400):
                sender.enqueue(number, "clicks", key=str(number % 20))
            assert await sender.wait_for_idle(1)
            assert len(kinesis.requests[-1]) == 20
            kinesis.limited = set()
            await anyio.sleep(6)
            enqueue_keyed(sender, range(400, 800))
        assert len(kinesis.requests[-1]) == 2
        assert sorted(kinesis.numbers()) == list(range(-1, 800))

    async def test_an_old_map_loses_nothing_on_a_stream_that_was_made_again(self):
        kinesis = SimulatedKinesis(shards=1)
        async with sender_to(kinesis, True) as sender:
            await sender.send(-1, "clicks")
            await anyio.sleep(30)
            kinesis.recreate(2)
            kinesis.limited = {"ListShards"}
            for key in sorted(map(str, range(100)), key=lambda key: kinesis.shard_of(key).id):
                sender.enqueue(key, "clicks", key=key)
        assert sorted(kinesis.numbers()) == list(range(100))

    async def test_a_missing_permission_is_named_and_loses_nothing(self, caplog):
        kinesis = SimulatedKinesis()
        kinesis.denied = {"ListShards"}
        async with sender_to(kinesis, True) as sender:
            enqueue_keyed(sender, range(10))
            await anyio.sleep(5)
            assert "ListShards with AccessDeniedException" in caplog.text
            kinesis.denied = set()
        assert kinesis.numbers() == list(range(10))


@settings(max_examples=settings.default.max_examples // 5)
@given(
    st.lists(
        st.tuples(
            st.text(min_size=1, max_size=256) | st.just("same"),
            st.binary() | st.sampled_from([127, 128, 16_383, 16_384]).map(bytes),
        ),
        min_size=2,
    )
)
def test_aws_kinesis_agg_reads_back_what_was_packed(pairs):
    async def main():
        async with sender_to(kinesis, True) as sender:
            for key, data in pairs:
                sender.enqueue(data, "clicks", key=key)

    kinesis = SimulatedKinesis()
    anyio.run(main, backend_options={"loop_factory": VirtualTimeLoop})
    [record] = kinesis.shards[0].records
    assert unpack(record) == pairs


@backends("asyncio")
async def test_aggregates_survive_a_split_and_a_merge_on_kinesalite(kinesalite):
    async def send_thousand(first):
        enqueue_keyed(sender, range(first, first + 1000))
        assert await sender.wait_for_idle(20)

    stream, client = kinesalite.create_stream(shards=2), kinesalite.client
    handler = KinesisHandler(stream, aggregate=True, **client_options(kinesalite.port))
    async with make_sender(handler) as sender:
        await send_thousand(0)
        first, second = (shard["ShardId"] for shard in kinesalite.shards(stream))
        client.split_shard(StreamName=stream, ShardToSplit=first, NewStartingHashKey=str(2**126))
        kinesalite.wait_until_active(stream)
        await send_thousand(1000)
        child = kinesalite.shards(stream)[-1]["ShardId"]
        client.merge_shards(StreamName=stream, ShardToMerge=child, AdjacentShardToMerge=second)
        kinesalite.wait_until_active(stream)
        await send_thousand(2000)

    await anyio.sleep(1.1)  # kinesalite dates a new shard's records up to a second ahead
    seen = []
    for shard in kinesalite.shards(stream):
        start, end = (int(shard["HashKeyRange"][f"{e}HashKey"]) for e in ("Starting", "Ending"))
        seen += read_as_kcl(kinesalite.read_shard(stream, shard["ShardId"]), start, end)
    assert sorted(int(data) for _, data in seen) == list(range(3000))
    assert len(kinesalite.records(stream)) < 30
