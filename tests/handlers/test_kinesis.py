import base64
import gzip
import json
import logging

import anyio
import pytest
from aiobotocore.config import AioConfig
from aiobotocore.session import AioSession
from botocore.loaders import JSONFileLoader

from batchsender import (
    Codec,
    ConfigurationError,
    Format,
    GzipCodec,
    InvalidMessage,
    MessageTooLarge,
    RetryPolicy,
    UndeliveredError,
)
from batchsender.handlers.kinesis import KinesisHandler
from batchsender.queues import delivery

from ..support.helpers import backends, make_sender, until
from ..support.kinesis import client_options

pytestmark = pytest.mark.anyio

MIB = 2**20
QUICK = RetryPolicy(initial_delay=0.01, max_delay=0.05)


def unstarted(stream="stream", **options):
    return make_sender(KinesisHandler(stream, **client_options(1), **options))


@backends("asyncio", "uvloop")
async def test_every_message_arrives_and_those_without_a_key_spread_over_shards(kinesalite):
    stream = kinesalite.create_stream(shards=4)
    events = [{"n": number, "text": "é"} for number in range(2000)]
    async with make_sender(KinesisHandler(stream, **kinesalite.options)) as sender:
        sender.enqueue_many(events, "clicks")
    shards = [
        kinesalite.read_shard(stream, shard["ShardId"]) for shard in kinesalite.shards(stream)
    ]
    arrived = [json.loads(record["Data"]) for shard in shards for record in shard]
    assert sorted(arrived, key=lambda event: event["n"]) == events
    assert all(350 < len(shard) < 650 for shard in shards)


async def test_the_channel_names_the_stream_and_the_key_is_the_partition_key(kinesalite):
    stream = kinesalite.create_stream()
    async with make_sender(KinesisHandler(codec=GzipCodec(), **kinesalite.options)) as sender:
        await sender.send(b"\x00\xff", stream, key='ü"\\' * 85)
    [record] = kinesalite.records(stream)
    assert (gzip.decompress(record["Data"]), record["PartitionKey"]) == (b"\x00\xff", 'ü"\\' * 85)


async def test_an_arn_is_sent_as_one(fake_kinesis):
    arn = "arn:aws:kinesis:us-east-1:123456789012:stream/clicks"
    async with make_sender(KinesisHandler(arn, **fake_kinesis.options)) as sender:
        await sender.send(1, "clicks")
    [request] = fake_kinesis.requests
    assert (request["StreamARN"], "StreamName" in request) == (arn, False)


async def test_a_record_may_have_one_mib_with_its_key_and_no_more(kinesalite):
    stream = kinesalite.create_stream()
    async with make_sender(KinesisHandler(stream, **kinesalite.options)) as sender:
        sender.enqueue(b"small", "clicks")
        with pytest.raises(MessageTooLarge, match="with its key"):
            sender.enqueue(bytes(MIB - 3), "clicks", key="éé")
        with pytest.raises(MessageTooLarge):
            sender.enqueue(bytes(MIB), "clicks")
        sender.enqueue(bytes(MIB - 4), "clicks", key="éé")
    assert sorted(map(len, kinesalite.bodies(stream))) == [5, MIB - 4]


async def test_a_stream_with_a_raised_limit_takes_larger_records(fake_kinesis):
    handler = KinesisHandler("stream", max_record_bytes=10 * MIB, **fake_kinesis.options)
    async with make_sender(handler) as sender:
        sender.enqueue_many([bytes(6 * MIB)] * 2, "clicks")
    assert [len(request["Records"]) for request in fake_kinesis.requests] == [1, 1]


@pytest.mark.parametrize("limit", [5 * MIB, 10 * MIB])
async def test_keys_count_toward_the_size_of_a_request(fake_kinesis, limit):
    handler = KinesisHandler("stream", max_record_bytes=limit, **fake_kinesis.options)
    async with make_sender(handler) as sender:
        for _ in range(500):
            sender.enqueue(bytes(limit // 500 - 1), "clicks", key="é" * 256)
    sizes = [
        sum(len(base64.b64decode(r["Data"]) + r["PartitionKey"].encode()) for r in q["Records"])
        for q in fake_kinesis.requests
    ]
    assert len(sizes) > 1 and max(sizes) <= limit
    assert len(fake_kinesis.stored) == 500


async def test_a_request_has_at_most_500_records(fake_kinesis):
    handler = KinesisHandler("stream", **fake_kinesis.options)
    async with make_sender(handler, requests_per_worker=2000) as sender:
        sender.enqueue_many(range(1100), "clicks")
    assert sorted(len(request["Records"]) for request in fake_kinesis.requests) == [100, 500, 500]


class Envelope(Codec):
    carries_headers = True

    def encode(self, payload, headers):
        return json.dumps([headers, payload]).encode(), Format("application/json")


@pytest.mark.parametrize("codec", [None, Envelope()], ids=["json", "carries headers"])
def test_delivery_options_are_refused(codec):
    with pytest.raises(InvalidMessage, match=r"cannot honour.*to a queue"):
        unstarted(codec=codec).enqueue(1, "clicks", headers=delivery(delay=5))


async def test_an_ordered_channel_keeps_messages_with_no_key_on_one_shard(kinesalite):
    stream = kinesalite.create_stream(shards=4)
    handler = KinesisHandler(stream, **kinesalite.options)
    async with make_sender(handler, ordered=True) as sender:
        sender.enqueue_many(range(20), "events")
    assert [int(record["Data"]) for record in kinesalite.records(stream)] == list(range(20))


async def test_a_codec_that_carries_headers_keeps_a_dead_letters_origin(fake_kinesis):
    def reject(messages, channel):
        return [message.reject("no such user") for message in messages]

    dead_letters = KinesisHandler("stream", codec=Envelope(), **fake_kinesis.options)
    async with make_sender(reject, on_failure=dead_letters) as sender:
        sender.enqueue(1, "mail", headers={"a": "b"})
    origin = {"batchsender-channel": "mail", "batchsender-last-error": "no such user"}
    assert json.loads(fake_kinesis.stored[0]) == [{"a": "b", **origin}, 1]


async def test_headers_are_accepted_if_the_codec_carries_them(fake_kinesis):
    handler = KinesisHandler("stream", codec=GzipCodec(Envelope()), **fake_kinesis.options)
    async with make_sender(handler) as sender:
        sender.enqueue(1, "clicks", headers={"a": "b"})
    assert json.loads(gzip.decompress(fake_kinesis.stored[0])) == [{"a": "b"}, 1]


@pytest.mark.parametrize(
    "options", [{"stream": "a/b"}, {"region": "x"}, {"session": object()}, {"max_record_bytes": 1}]
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        KinesisHandler(**options)


async def test_failures_inside_a_200_alone_are_retried(fake_kinesis):
    codes = {b"1": "ProvisionedThroughputExceededException", b"4": "InternalFailure", b"8": "Novel"}
    fake_kinesis.entry_error = lambda data: codes.pop(data, None)
    async with make_sender(KinesisHandler("stream", **fake_kinesis.options)) as sender:
        sender.enqueue_many(range(10), "clicks")
    first, *retries = (len(request["Records"]) for request in fake_kinesis.requests)
    assert (first, sum(retries)) == (10, 3)
    assert sorted(map(int, fake_kinesis.stored)) == list(range(10))


async def test_throttling_never_makes_a_message_stuck_and_an_unknown_code_does(
    fake_kinesis, dead_letters
):
    codes = {b"hot": "ProvisionedThroughputExceededException", b"odd": "Novel"}
    fake_kinesis.entry_error = codes.get
    handler = KinesisHandler("stream", **fake_kinesis.options)
    retry = RetryPolicy(stuck_after=0.1, initial_delay=0.01, max_delay=0.02)
    async with make_sender(handler, retry=retry, on_failure=dead_letters) as sender:
        sender.enqueue_many([b"hot", b"odd"], "clicks")
        while not dead_letters.messages:
            await sender.send(b"fine", "clicks")
        codes.clear()
    assert dead_letters.payloads == [b"odd"]
    assert b"hot" in fake_kinesis.stored


@pytest.mark.parametrize("body", ["", "<html>", "{}", '{"Records": []}', '{"Records": [{}]}'])
async def test_a_200_that_confirms_nothing_counts_nothing_as_sent(fake_kinesis, body):
    fake_kinesis.reply = (200, body)
    async with make_sender(KinesisHandler("stream", **fake_kinesis.options), retry=QUICK) as sender:
        sender.enqueue(1, "clicks")
        await until(lambda: len(fake_kinesis.requests) > 1)
        fake_kinesis.reply = None
    assert fake_kinesis.stored == [b"1"]


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("ProvisionedThroughputExceededException", 400),
        ("AccessDeniedException", 400),
        ("InternalFailureException", 500),
    ],
)
async def test_a_failed_request_is_retried_whole_and_only_by_the_sender(fake_kinesis, code, status):
    fake_kinesis.fail_requests(code, status=status)
    config = AioConfig(retries={"max_attempts": 5})
    handler = KinesisHandler("stream", config=config, **fake_kinesis.options)
    async with make_sender(handler, retry=QUICK) as sender:
        sender.enqueue_many(range(10), "clicks")
        await until(lambda: len(fake_kinesis.requests) > 3)
        fake_kinesis.reply = None
    assert {len(request["Records"]) for request in fake_kinesis.requests} == {10}
    assert sender.stats().retried == 10 * (len(fake_kinesis.requests) - 1)


async def test_a_request_refused_as_invalid_is_probed_for_a_bad_record(fake_kinesis):
    fake_kinesis.fail_requests("ValidationException")
    async with make_sender(KinesisHandler("stream", **fake_kinesis.options), retry=QUICK) as sender:
        sender.enqueue_many(range(10), "clicks")
        await until(lambda: len(fake_kinesis.requests) > 2)
        fake_kinesis.reply = None
    assert [len(request["Records"]) for request in fake_kinesis.requests[:3]] == [10, 1, 1]


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("InvalidSignatureException", "No match.\n\nx-amz-security-token:s3cret"),
        ("ValidationException", "Value 's3cret' at 'records.1' failed"),
    ],
)
async def test_an_error_that_quotes_a_secret_is_cut(fake_kinesis, caplog, code, text):
    caplog.set_level(logging.DEBUG, "batchsender")
    fake_kinesis.fail_requests(code, text)
    async with make_sender(KinesisHandler("stream", **fake_kinesis.options)) as sender:
        sender.enqueue(1, "clicks")
        await until(lambda: code in caplog.text)
        with pytest.raises(UndeliveredError) as raised:
            await sender.aclose(0)
    assert "s3cret" not in caplog.text + str(raised.value)


async def test_messages_wait_for_a_stream_that_comes_later(kinesalite):
    async with make_sender(KinesisHandler("late", **kinesalite.options), retry=QUICK) as sender:
        sender.enqueue_many(range(100), "clicks")
        await until(lambda: sender.stats().retried >= 200)
        assert sender.sent_message_count == 0
        kinesalite.create_stream("late")
    assert sorted(map(int, kinesalite.bodies("late"))) == list(range(100))


async def test_the_default_credential_chain_is_searched_until_it_has_some(
    fake_kinesis, monkeypatch, tmp_path, caplog
):
    monkeypatch.setenv("AWS_ENDPOINT_URL", fake_kinesis.options["endpoint_url"])
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    async with make_sender(KinesisHandler("stream"), retry=QUICK) as sender:
        sender.enqueue(1, "clicks")
        await until(lambda: "Unable to locate credentials" in caplog.text)
        (tmp_path / "credentials").write_text(
            "[default]\naws_access_key_id = FROMFILE\naws_secret_access_key = testing\n"
        )
    signature = fake_kinesis.requests[0]["headers"]["Authorization"]
    assert "Credential=FROMFILE/" in signature and "/eu-west-1/kinesis/" in signature


async def test_the_users_session_is_used_and_left_as_it_was(fake_kinesis):
    session = AioSession()
    session.set_credentials("FROMSESSION", "testing")
    options = {name: fake_kinesis.options[name] for name in ("endpoint_url", "region_name")}
    async with make_sender(KinesisHandler("stream", session=session, **options)) as sender:
        await sender.send(1, "clicks")
        async with session.create_client("kinesis", **options) as client:
            records = [{"Data": b"2", "PartitionKey": "k"}]
            reply = await client.put_records(StreamName="stream", Records=records)
    assert "Credential=FROMSESSION/" in fake_kinesis.requests[0]["headers"]["Authorization"]
    assert (fake_kinesis.stored, reply["FailedRecordCount"]) == ([b"1", b"2"], 0)


async def test_opening_lets_other_tasks_run_between_botocores_models(monkeypatch):
    def load_and_note(loader, path):
        if (model := load_file(loader, path)) is not None:
            turn_of[path.rpartition("/")[2]] = turns
        return model

    async def count_turns():
        nonlocal turns
        while True:
            turns += 1
            await anyio.sleep(0)

    turns, turn_of, load_file = 0, {}, JSONFileLoader.load_file
    monkeypatch.setattr(JSONFileLoader, "load_file", load_and_note)
    handler = KinesisHandler("stream", session=AioSession(), **client_options(1))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(count_turns)
        await handler.open()
        await handler.aclose()
        tasks.cancel_scope.cancel()
    assert turn_of["endpoints"] < turn_of["service-2"] < turn_of["endpoint-rule-set-1"]
