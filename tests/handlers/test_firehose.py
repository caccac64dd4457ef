import gzip
import json
from base64 import b64decode

import pytest

from batchsender import ConfigurationError, GzipCodec, InvalidMessage
from batchsender.handlers.firehose import FirehoseHandler
from batchsender.queues import delivery
from batchsender.testing import Received

from ..support.aws import Refusal
from ..support.helpers import make_sender
from .aws import AwsContract, error_of, options_for, payload_in, send, send_as_dead_letters

pytestmark = pytest.mark.anyio


@pytest.fixture
def stream(aws):
    return aws.create_delivery_stream()


@pytest.fixture
def firehose(aws, stream):
    return lambda **options: FirehoseHandler(stream, **options_for(aws.server_port), **options)


def records_of(request):
    return [b64decode(record["Data"]) for record in request["Records"]]


class TestContract(AwsContract):
    lacks = frozenset({"keys", "headers"})

    @pytest.fixture
    def channel(self, stream):
        return stream

    @pytest.fixture
    def handler(self, faults):
        return FirehoseHandler(**options_for(faults.port))

    @pytest.fixture
    def received(self, aws, stream):
        return lambda: [
            Received(payload_in(line.decode())) for line in aws.bucket_of(stream).splitlines()
        ]

    @pytest.fixture
    def refuse_once(self, aws):
        return lambda text: aws.failures.update({text: "ServiceUnavailableException"})

    @pytest.fixture
    def invalid_messages(self):
        return [{"payload": "two\nlines"}]


async def test_each_message_becomes_exactly_one_line(aws, stream, firehose):
    await send(firehose(), {"a": "x\ny"}, "text", "ended\n", b'{\n "pretty": 1\n}\n')
    assert aws.bucket_of(stream) == b'{"a":"x\\ny"}\ntext\nended\n{ "pretty": 1}\n'


async def test_a_compressed_payload_becomes_a_readable_line(aws, stream, firehose):
    await send(firehose(codec=GzipCodec()), {"n": 1})
    assert aws.bucket_of(stream) == b'{"n":1}\n'


async def test_without_newlines_the_bytes_arrive_as_they_are(aws, stream, firehose):
    await send(firehose(newline=False, codec=GzipCodec()), "a\nb", b"\xff")
    assert gzip.decompress(aws.bucket_of(stream)) == b"a\nb\xff"


async def test_a_pack_holds_at_most_500_lines_and_one_record(aws, stream, firehose):
    lines = [b"%d" % number for number in range(600)] + [b"x" * 600_000] * 2
    await send(firehose(pack=True), *lines, requests_per_worker=1000)
    [request] = aws.calls("PutRecordBatch")
    assert [record.count(b"\n") for record in records_of(request)] == [500, 101, 1]
    assert aws.bucket_of(stream).splitlines() == lines


async def test_only_the_messages_of_a_failed_pack_are_sent_again(aws, stream, firehose):
    aws.failures["550"] = "InternalFailure"
    lines = [b"%d" % number for number in range(600)]
    assert await send(firehose(pack=True), *lines, requests_per_worker=1000) == []
    assert aws.bucket_of(stream).splitlines() == lines


async def test_a_dead_letter_keeps_its_channel_key_and_last_error(aws, stream, firehose):
    await send_as_dead_letters(firehose(), ("two\nlines", {"key": "user-7"}), b"\xff\n\xff")
    text, binary = map(json.loads, aws.bucket_of(stream).splitlines())
    assert (text["channel"], text["key"], text["payload"]) == ("orders", "user-7", "two\nlines")
    assert "no such user" in text["last_error"]
    assert b64decode(binary["payload_base64"]) == b"\xff\n\xff"


async def test_a_dead_letter_too_large_for_an_envelope_goes_bare(aws, stream, firehose):
    await send_as_dead_letters(firehose(), "x" * 1_023_999)
    assert aws.bucket_of(stream) == b"x" * 1_023_999 + b"\n"


@pytest.mark.parametrize(
    ("payload", "channel", "options", "words"),
    [
        ("two\nlines", "clicks", {}, "newline=False"),
        (b"x" * 1_024_000, "clicks", {}, "split it"),
        ("text", "no stream", {}, "names no stream"),
        ("text", "clicks", {"headers": delivery(delay=5)}, "cannot honour a delay"),
    ],
    ids=["newline", "size", "channel", "delay"],
)
def test_enqueue_refuses_what_could_not_arrive_whole(aws, payload, channel, options, words):
    with pytest.raises(InvalidMessage, match=words):
        make_sender(FirehoseHandler(**aws.options)).enqueue(payload, channel, **options)


@pytest.mark.parametrize(
    "options", [{"stream": "a b"}, {"pack": True, "newline": False}, {"region": "eu-west-1"}]
)
def test_a_wrong_option_is_refused(aws, options):
    with pytest.raises(ConfigurationError):
        FirehoseHandler(**aws.options, **options)


@pytest.mark.parametrize("body", ["<html>", "{}", '{"RequestResponses": []}'])
async def test_a_reply_that_is_not_firehoses_confirms_nothing(aws, firehose, body):
    aws.answer = lambda action: (200, body)
    assert "unreadable" in await error_of(firehose())


async def test_an_error_does_not_quote_a_record(aws, firehose):
    def refuse(action):
        raise Refusal("InvalidArgumentException", "Bad: s3cret payload")

    aws.answer = refuse
    error = await error_of(firehose())
    assert "InvalidArgumentException" in error
    assert "s3cret" not in error
