import json

import pytest

from batchsender import ConfigurationError, InvalidMessage, QueueMessageSender
from batchsender.queues import QueueError, Unsupported, open_queue
from batchsender.queues.drivers.sqs import SqsDriver

from ..support.helpers import make_sender, payloads
from ..support.kinesis import CREDENTIALS
from ..support.sqs import Moto
from .cloud import CloudContract


@pytest.fixture(scope="session")
def moto():
    with Moto() as server:
        yield server


class Account:
    def __init__(self, moto):
        self._client, self._url_of = moto.client, moto.url_of

    def create(self, name, **attributes):
        return self._client.create_queue(QueueName=name, Attributes=attributes)["QueueUrl"]

    def send(self, name, text, **more):
        self._client.send_message(QueueUrl=self.create(name), MessageBody=text, **more)

    def texts(self, name):
        answer = self._client.receive_message(QueueUrl=self._url_of(name), MaxNumberOfMessages=10)
        return [message["Body"] for message in answer.get("Messages", ())]

    def attribute(self, name, key):
        answer = self._client.get_queue_attributes(
            QueueUrl=self._url_of(name), AttributeNames=[key]
        )
        return answer["Attributes"][key]

    def names(self):
        return [url.rpartition("/")[2] for url in self._client.list_queues().get("QueueUrls", ())]

    def delete(self, name):
        self._client.delete_queue(QueueUrl=self._url_of(name))


class TestSqs(CloudContract):
    driver = SqsDriver
    lacks = frozenset(
        {"peek pending", "peek in_progress", "peek failed", "priority", "order", "stale receipts"}
    )

    @pytest.fixture
    def url(self, moto):
        yield f"sqs://?region_name=us-east-1&endpoint_url={moto.options['endpoint_url']}"
        moto.recover()

    @pytest.fixture
    def options(self):
        return CREDENTIALS

    @pytest.fixture
    def account(self, moto):
        return Account(moto)

    @pytest.fixture
    def restart_server(self, moto):
        return moto.outage

    async def test_the_environment_can_say_everything(self, moto, prefix, queue, monkeypatch):
        monkeypatch.setenv("AWS_ENDPOINT_URL", moto.options["endpoint_url"])
        for name, value in CREDENTIALS.items():
            monkeypatch.setenv(name.upper(), value)
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        async with open_queue("sqs://", prefix=prefix) as plain:
            await plain.publish(["a"], "events")
        self.assert_same(await self.take(queue, 1), ["a"])

    async def test_a_missing_region_is_named(self, moto):
        url = f"sqs://?endpoint_url={moto.options['endpoint_url']}"
        async with open_queue(url, **CREDENTIALS) as queue:
            with pytest.raises(ConfigurationError, match="needs a region"):
                await queue.length("events")

    async def test_new_queues_keep_messages_for_14_days(self, queue, account, prefix):
        await queue.publish(["a"], "events")
        for name in (f"{prefix}events", f"batchsender-failed-{prefix}events"):
            assert account.attribute(name, "MessageRetentionPeriod") == "1209600"

    async def test_an_existing_queue_keeps_its_settings_and_its_size_limit_holds(
        self, queue, account, prefix, dead_letters
    ):
        account.create(f"{prefix}events", MaximumMessageSize="1024", MessageRetentionPeriod="600")
        async with make_sender(queue, on_failure=dead_letters) as sender:
            sender.enqueue_many(["x" * 2000, "x" * 800], "events")
        assert "is set to take 1,024" in dead_letters.messages[0].last_error
        await queue.set_aside("events", await self.take(queue, 1), error="long " * 100)
        await queue.retry("events")
        self.assert_same(await self.take(queue, 1), ["x" * 800])
        assert account.attribute(f"{prefix}events", "MessageRetentionPeriod") == "600"

    async def test_releases_do_not_set_off_a_redrive_policy(self, queue, account, prefix):
        account.create(f"{prefix}dlq")
        target = account.attribute(f"{prefix}dlq", "QueueArn")
        policy = json.dumps({"deadLetterTargetArn": target, "maxReceiveCount": 1})
        account.create(f"{prefix}events", RedrivePolicy=policy)
        await queue.publish(["a"], "events")
        for attempt in (1, 2, 3):
            [each] = await self.take(queue, 1)
            assert each.attempts == attempt
            await queue.release("events", [each])
        assert account.texts(f"{prefix}dlq") == []

    @pytest.mark.parametrize("size", [1, 2**20 - 100])
    async def test_a_bare_messages_attributes_are_its_headers(self, queue, account, prefix, size):
        attributes = {
            "a": {"DataType": "String", "StringValue": "é"},
            "b": {"DataType": "Binary", "BinaryValue": b"\xff"},
        }
        account.send(f"{prefix}events", "x" * size, MessageAttributes=attributes)
        await queue.set_aside("events", await self.take(queue, 1))
        await queue.retry("events")
        [each] = await self.take(queue, 1)
        assert each.headers == {"a": "é", "b": b"\xff"}

    async def test_what_short_polls_miss_is_found(self, queue, moto):
        def miss(action, parameters):
            return (200, {}) if parameters.get("WaitTimeSeconds") == 0 else None

        moto.answer = miss
        await queue.publish(["a"], "events")
        await queue.set_aside("events", await queue.lease("events"))
        assert await queue.lease("events") == []
        assert len(await queue.retry("events")) == 1
        self.assert_same(await self.take(queue, 1), ["a"])

    async def test_a_look_at_an_idle_channel_is_one_request_that_seldom_waits(self, queue, moto):
        await queue.lease("events")
        moto.requests.clear()
        for _ in range(10):
            await queue.lease("events")
        assert [each.get("WaitTimeSeconds") for _, each in moto.requests] == [0] * 9 + [1]

    async def test_only_the_failed_entries_of_a_batch_are_sent_again_or_given_up(
        self, queue, moto, dead_letters
    ):
        failures = [("InternalError", False)]

        def fail(action, entry):
            text = json.loads(entry["MessageBody"])["text"]
            if text == "bad":
                return "InvalidMessageContents", True
            return failures.pop() if text == "unlucky" and failures else None

        moto.entry_failure = fail
        async with QueueMessageSender(on_failure=dead_letters) as sender:
            sender.add_message_handler(queue)
            sender.enqueue_many(["fine", "bad", "unlucky"], "events")
        assert (payloads(dead_letters.messages), failures) == ([b"bad"], [])
        self.assert_same(await queue.lease("events", 10), ["fine", "unlucky"])

    async def test_a_request_that_fails_among_others_repeats_none_of_them(self, queue, moto):
        failures = [(500, {"__type": "InternalError"})]
        moto.answer = lambda action, _: action == "SendMessageBatch" and failures and failures.pop()
        async with make_sender(queue) as sender:
            sender.enqueue_many(range(25), "events")
        assert not failures
        self.assert_same(await queue.lease("events", 100), list(range(25)))

    @pytest.mark.parametrize(
        ("failing", "failed"), [("SendMessageBatch", 0), ("DeleteMessageBatch", 1)]
    )
    async def test_a_move_that_fails_halfway_loses_nothing(self, queue, moto, failing, failed):
        await queue.publish(["a"], "events")
        leased = await self.take(queue, 1)
        moto.entry_failure = lambda action, _: action == failing and ("InternalError", False)
        with pytest.raises(QueueError, match="InternalError"):
            await queue.set_aside("events", leased)
        await self.has_length(queue, 0, 1, failed)

    async def test_delays_and_leases_keep_within_sqss_limits(self, queue, moto):
        await queue.publish(["a"], "events")
        leased = await self.take(queue, 1, seconds=43_200)
        await queue.extend("events", leased, 43_200)
        await queue.release("events", leased, delay=86_400)
        entries = [entry for _, each in moto.requests for entry in each.get("Entries", ())]
        assert max(entry.get("DelaySeconds", 0) for entry in entries) == 900
        assert 43_000 < max(entry.get("VisibilityTimeout", 0) for entry in entries) < 43_200

    async def test_queues_that_exist_need_no_right_to_create(self, queue, moto, connect):
        await queue.publish(["a"], "events")
        moto.answer = lambda action, _: (
            action == "CreateQueue" and (403, {"__type": "AccessDenied"})
        )
        async with connect() as limited:
            self.assert_same(await self.take(limited, 1), ["a"])
            with pytest.raises(QueueError, match="CreateQueue with AccessDenied"):
                await limited.lease("another")

    async def test_peeking_says_why_not(self, queue):
        with pytest.raises(Unsupported, match="counts as an attempt"):
            await queue.peek("events")

    async def test_names_keep_to_sqss_rules(self, queue, prefix):
        await queue.publish(["a"], "x" * (61 - len(prefix)))
        for channel, rule in [("x" * (62 - len(prefix)), "1 to 61"), ("orders.fifo", "FIFO")]:
            with pytest.raises(InvalidMessage, match=rule):
                await queue.publish(["a"], channel)


@pytest.mark.parametrize(
    "url",
    ["sqs://orders", "sqs://id:hunter2@", "sqs://?aws_secret_access_key=hunter2", "sqs://?region"],
)
def test_a_bad_url_is_refused_and_not_quoted(url):
    with pytest.raises(ConfigurationError, match="an SQS URL is") as caught:
        open_queue(url, endpoint_url="http://127.0.0.1:1", **CREDENTIALS)
    assert "hunter2" not in str(caught.value)
