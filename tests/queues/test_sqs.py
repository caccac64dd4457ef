import json
import ssl

import anyio
import pytest
import trustme

from batchsender import ConfigurationError, InvalidMessage, QueueMessageSender
from batchsender.queues import QueueError, Unsupported, open_queue
from batchsender.queues.drivers import sqs
from batchsender.queues.drivers.sqs import SqsDriver

from ..support.faulty_http import answering, response
from ..support.helpers import make_sender, payloads
from ..support.kinesis import CREDENTIALS, client_options
from ..support.proxy import Proxy
from ..support.sqs import Moto
from .cloud import CLOUD_LACKS, CloudContract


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

    def hide_one(self, name):
        url = self._url_of(name)
        [message] = self._client.receive_message(QueueUrl=url)["Messages"]
        return lambda: self._client.change_message_visibility(
            QueueUrl=url, ReceiptHandle=message["ReceiptHandle"], VisibilityTimeout=0
        )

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
    lacks = CLOUD_LACKS | {"peek pending", "stale receipts", "age before a lease"}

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

    async def test_a_move_that_is_tried_again_sends_no_second_copy(self, queue, moto):
        await queue.publish(["a"], "events")
        leased = await self.take(queue, 1)
        moto.entry_failure = lambda action, _: action == "DeleteMessageBatch" and ("Oops", False)
        with pytest.raises(QueueError, match="Oops"):
            await queue.set_aside("events", leased)
        moto.recover()
        await queue.set_aside("events", leased)
        await self.has_length(queue, 0, 0, 1)

    async def test_throttled_entries_of_every_batch_call_are_repeated(
        self, queue, moto, monkeypatch
    ):
        monkeypatch.setattr(sqs, "THROTTLE_PAUSES", (0,))
        throttled = []

        def throttle_the_second_of_several(action, entry):
            if entry["Id"] == "1" and len(moto.requests[-1][1]["Entries"]) > 1:
                throttled.append(action)
                return "RequestThrottled", True
            return None

        moto.entry_failure = throttle_the_second_of_several
        await queue.publish(range(3), "events")
        leased = await self.take(queue, 3)
        assert await queue.extend("events", leased) == []
        await queue.set_aside("events", leased)
        assert len(await queue.retry("events")) == 3
        await self.has_length(queue, 3, 0, 0)
        assert len(set(throttled)) == 3

    @pytest.mark.parametrize("code", ["RequestThrottled", "KmsDisabled", "KMS.NotFoundException"])
    async def test_lasting_trouble_that_sqs_blames_on_the_sender_gives_up_no_message(
        self, queue, moto, dead_letters, monkeypatch, code
    ):
        monkeypatch.setattr(sqs, "THROTTLE_PAUSES", (0,))
        failures = [(code, True)] * 2
        moto.entry_failure = lambda *_: failures and failures.pop()
        async with make_sender(queue, on_failure=dead_letters) as sender:
            sender.enqueue("a", "events")
        assert (dead_letters.messages, failures) == ([], [])
        await self.has_length(queue, 1, 0, 0)

    async def test_a_renewal_that_stays_throttled_is_an_error_and_no_lost_lease(
        self, queue, moto, monkeypatch
    ):
        monkeypatch.setattr(sqs, "THROTTLE_PAUSES", (0,))
        await queue.publish(["a"], "events")
        leased = await self.take(queue, 1)
        moto.entry_failure = lambda *_: ("RequestThrottled", True)
        with pytest.raises(QueueError, match="RequestThrottled"):
            await queue.extend("events", leased)
        moto.entry_failure = lambda *_: ("AWS.SimpleQueueService.MessageNotInflight", True)
        assert await queue.extend("events", leased) == leased

    async def test_failed_messages_under_a_redrive_policy_are_not_searched(
        self, queue, account, prefix
    ):
        account.create(f"{prefix}dlq")
        target = account.attribute(f"{prefix}dlq", "QueueArn")
        policy = json.dumps({"deadLetterTargetArn": target, "maxReceiveCount": 1})
        account.create(f"batchsender-failed-{prefix}events", RedrivePolicy=policy)
        ids = await self.fail(queue, 1)
        with pytest.raises(Unsupported, match="redrive policy"):
            await queue.peek("events", "failed")
        with pytest.raises(Unsupported, match="redrive policy"):
            await queue.retry("events", ["no such id"])
        assert await queue.retry("events") == ids

    async def test_a_peek_at_more_than_it_can_read_gives_a_sample(self, queue):
        await self.fail(queue, 12)
        queue._driver.max_batch_bytes = 100
        await queue.aclose()
        await queue.open()
        assert len(await queue.peek("events", "failed", 0, 12)) == 10
        with pytest.raises(Unsupported, match="from 0 to at most 10"):
            await queue.peek("events", "failed", 10, 12)

    async def test_idle_channels_take_turns_at_long_polls(self, queue, moto):
        for channel in "abc":
            await queue.publish(["later"], channel, delay=600)
        moto.requests.clear()
        async with anyio.create_task_group() as tasks:
            for channel in "abc":
                tasks.start_soon(queue.lease, channel)
        for channel in "abc":
            await queue.lease(channel)
        waits = [each["WaitTimeSeconds"] for _, each in moto.requests]
        assert (sum(waits[:3]), sum(waits[3:])) == (1, 2)

    async def test_a_renewal_after_a_silent_one_uses_a_new_connection(self, tmp_path):
        # moto keeps no connection open, so one reply here serves for every request.
        attributes = {
            "MaximumMessageSize": "1024",
            "ApproximateReceiveCount": "1",
            "SentTimestamp": "0",
        }
        message = {"MessageId": "a", "Body": "a", "ReceiptHandle": "a", "Attributes": attributes}
        fields = {
            "QueueUrl": "q",
            "Attributes": attributes,
            "Messages": [message],
            "Successful": [{"Id": "0"}],
        }
        reply = response(200, json.dumps(fields).encode())
        authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(tls)
        authority.cert_pem.write_to_path(trusted := str(tmp_path / "ca.pem"))
        async with (
            answering(lambda _: reply, tls) as port,
            Proxy(port) as proxy,
            open_queue("sqs://", verify=trusted, **client_options(proxy.port, "https")) as far,
        ):
            leased = await far.lease("events")
            async with anyio.create_task_group() as tasks:
                for _ in range(4):  # This fills the pool with connections.
                    tasks.start_soon(far.extend, "events", leased)
            proxy.stall()
            with pytest.raises(QueueError, match="no answer"):
                await far.extend("events", leased, timeout=0.1)
            assert await far.extend("events", leased, timeout=5) == []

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
