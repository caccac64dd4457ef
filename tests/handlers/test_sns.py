import json
from base64 import b64decode

import pytest

from batchsender import ConfigurationError, InvalidMessage
from batchsender.handlers.rabbitmq import properties
from batchsender.handlers.sns import SnsHandler
from batchsender.queues import delivery
from batchsender.testing import Received

from ..support.helpers import make_sender, payloads
from .aws import AwsContract, error_of, options_for, send, send_as_dead_letters

pytestmark = pytest.mark.anyio

ARN = "arn:aws:sns:us-east-1:123456789012:orders"
TEN_HEADERS = {f"h{number}": "v" for number in range(10)}


@pytest.fixture
def topic(aws):
    return aws.create_topic()


@pytest.fixture
def fifo_topic(aws):
    return aws.create_topic(fifo=True)


@pytest.fixture
def sns(aws):
    return lambda arn, **options: SnsHandler(arn, **options_for(aws.server_port), **options)


def attributes_of(message):
    return {n: each["StringValue"] for n, each in message.get("MessageAttributes", {}).items()}


def bodies(messages):
    return [message["Body"] for message in messages]


class TestContract(AwsContract):
    @pytest.fixture
    def handler(self, faults, fifo_topic):
        return SnsHandler(fifo_topic, **options_for(faults.port))

    @pytest.fixture
    def received(self, aws, fifo_topic):
        return lambda: [
            Received(each["Body"], each["Attributes"]["MessageGroupId"], attributes_of(each))
            for each in aws.published(fifo_topic)
        ]

    @pytest.fixture
    def invalid_messages(self):
        return [{"key": "k" * 129}, {"headers": {"a b": "v"}}]

    @pytest.fixture
    def refuse_once(self, aws):
        return lambda text: aws.failures.update({text: ("InternalError", "No.", False)})


async def test_headers_become_attributes_of_their_types(aws, topic, sns):
    headers = {"text": "é &=+", "int": 7, "float": 0.5, "bool": True, "list": ["a", 1, None]}
    await send(sns(topic), ({"n": 1}, {"headers": headers, "key": "any key at all"}))
    [message] = aws.published(topic)
    assert message["Body"] == '{"n":1}'
    assert message["MessageAttributes"] == {
        "text": {"DataType": "String", "StringValue": "é &=+"},
        "int": {"DataType": "Number", "StringValue": "7"},
        "float": {"DataType": "Number", "StringValue": "0.5"},
        "bool": {"DataType": "String", "StringValue": "true"},
        "list": {"DataType": "String.Array", "StringValue": '["a",1,null]'},
    }


async def test_a_request_with_bytes_in_a_header_is_the_same_as_botocores(aws, topic, sns):
    """moto's SQS cannot give a binary attribute back."""
    await send(sns(topic), ("é &=+", {"headers": {"h": b"\x00\xff"}}))
    attributes = {"h": {"DataType": "Binary", "BinaryValue": b"\x00\xff"}}
    entry = {"Id": "0", "Message": "é &=+", "MessageAttributes": attributes}
    aws.client("sns").publish_batch(TopicArn=topic, PublishBatchRequestEntries=[entry])
    ours, theirs = aws.calls("PublishBatch")
    assert ours == theirs


async def test_an_optional_header_never_becomes_an_eleventh_attribute(aws, topic, sns):
    await send(sns(topic), ("text", {"headers": properties(type="t", headers=TEN_HEADERS)}))
    assert attributes_of(aws.published(topic)[0]) == TEN_HEADERS


async def test_a_message_that_is_sent_twice_reaches_a_fifo_queue_once(aws, fifo_topic, sns):
    handler = sns(fifo_topic)
    aws.failures["same"] = ("InvalidParameter", "No.", True)
    [message] = await send(handler, "same")
    async with make_sender(handler) as sender:
        sender.resubmit([message, message])
        sender.enqueue("same", "events")
    first, second = [each["Attributes"] for each in aws.published(fifo_topic)]
    assert first["MessageDeduplicationId"] == message.id != second["MessageDeduplicationId"]
    assert first["MessageGroupId"] == "events"


async def test_only_a_message_that_sns_calls_invalid_is_given_up(aws, topic, sns):
    aws.failures = {
        "invalid": ("InvalidParameter", "No.", True),
        "throttled": ("Throttled", "No.", True),
        "kms": ("KMSAccessDenied", "No.", True),
        "unknown": ("Surprise", "No.", True),
    }
    given_up = await send(sns(topic), "good", *aws.failures)
    assert payloads(given_up) == [b"invalid"]
    assert sorted(bodies(aws.published(topic))) == ["good", "kms", "throttled", "unknown"]


async def test_an_error_does_not_quote_a_message(aws, topic, sns):
    aws.failures["s3cret"] = ("InvalidParameter", "Bad: s3cret payload", True)
    error = await error_of(sns(topic))
    assert "InvalidParameter" in error
    assert "s3cret" not in error


@pytest.mark.parametrize("body", ["{}", "<html/>", "<R><PublishBatchResult/></R>"])
async def test_a_reply_that_does_not_name_a_message_does_not_confirm_it(aws, sns, body):
    aws.answer = lambda action: (200, body)
    assert "reply" in await error_of(sns(ARN))


async def test_batches_shrink_for_a_topic_that_takes_less_than_was_said(aws, topic, sns):
    texts = [letter * 150_000 for letter in "ab"]
    assert await send(sns(topic, max_message_bytes=2**20), *texts) == []
    assert sorted(bodies(aws.published(topic))) == texts


async def test_a_dead_letter_keeps_its_channel_key_and_last_error(aws, fifo_topic, sns):
    await send_as_dead_letters(sns(fifo_topic), ("text", {"key": "é 7", "headers": {"h": "v"}}))
    [letter] = aws.published(fifo_topic)
    attributes = attributes_of(letter)
    assert "no such user" in attributes.pop("batchsender-last-error")
    assert attributes == {"h": "v", "batchsender-channel": "orders", "batchsender-key": "é 7"}
    assert letter["Body"] == "text"


async def test_a_dead_letter_that_sns_cannot_carry_goes_in_an_envelope(aws, topic, sns):
    await send_as_dead_letters(sns(topic), b"\xff", ("text", {"headers": TEN_HEADERS}))
    letters = aws.published(topic)
    binary, crowded = map(json.loads, bodies(letters))
    assert b64decode(binary["payload_base64"]) == b"\xff"
    assert (crowded["channel"], crowded["headers"]) == ("orders", TEN_HEADERS)
    assert list(map(attributes_of, letters)) == [{"batchsender-envelope": "true"}] * 2


@pytest.mark.parametrize(
    ("payload", "options", "words"),
    [
        ("", {}, "not empty"),
        (b"\xff", {}, "UTF-8"),
        ("a\x00b", {}, "control codes"),
        ("text", {"key": "a b"}, "message group"),
        ("text", {"key": "k" * 129}, "message group"),
        ("text", {"headers": {**TEN_HEADERS, "more": "v"}}, "11 headers"),
        ("text", {"headers": delivery(delay=5)}, "cannot honour a delay"),
        ("text", {"headers": {"h": "v" * 2**18}}, "with its headers"),
        *[("text", {"headers": {n: "v"}}, "name") for n in ("a b", "aWs.x", ".a", "a.", "a..b")],
        *[("text", {"headers": {"h": v}}, "value") for v in ("", None, {}, float("nan"), [[1]])],
    ],
)
def test_enqueue_refuses_what_sns_would_refuse_or_discard(aws, payload, options, words):
    with pytest.raises(InvalidMessage, match=words):
        make_sender(SnsHandler(f"{ARN}.fifo", **aws.options)).enqueue(payload, "events", **options)


@pytest.mark.parametrize(("arn", "options"), [("orders", {}), (ARN, {"max_message_bytes": 2**21})])
def test_a_wrong_option_is_refused(aws, arn, options):
    with pytest.raises(ConfigurationError):
        SnsHandler(arn, **aws.options, **options)
