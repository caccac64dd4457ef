import json
import logging
import time
from datetime import UTC, datetime

import pytest

from batchsender import ConfigurationError, InvalidMessage, QueueMessageSender
from batchsender.handlers.cloudwatch import CloudWatchLogsHandler
from batchsender.handlers.firehose import FirehoseHandler
from batchsender.logging import LogHandler
from batchsender.testing import Received

from ..support.aws import DAY
from ..support.gunicorn import Gunicorn
from ..support.helpers import make_sender, payloads
from .aws import AwsContract, error_of, options_for, payload_in, send, send_as_dead_letters

pytestmark = pytest.mark.anyio


@pytest.fixture
def group(aws):
    return aws.create_log_group()


@pytest.fixture
def handler(aws, group):
    return CloudWatchLogsHandler(group, **options_for(aws.server_port))


@pytest.fixture
def stored(aws, group):
    """Each text, with its time in seconds."""
    return lambda stream="events": {
        event["message"]: event["timestamp"] / 1000 for event in aws.log_events(group, stream)
    }


def at(text, seconds):
    return text, {"headers": {"batchsender-time": seconds}}


class TestContract(AwsContract):
    lacks = frozenset({"keys", "headers"})

    @pytest.fixture
    def handler(self, faults, group):
        return CloudWatchLogsHandler(group, **options_for(faults.port))

    @pytest.fixture
    def invalid_messages(self):
        return [{"headers": {"batchsender-time": -1}}]

    @pytest.fixture
    def received(self, aws, group):
        return lambda: [
            Received(payload_in(event["message"])) for event in aws.log_events(group, "events")
        ]


async def test_a_stream_that_was_deleted_is_made_again(aws, group, handler, stored):
    async with make_sender(handler) as sender:
        await sender.send("first", "events")
        aws.client("logs").delete_log_stream(logGroupName=group, logStreamName="events")
        await sender.send("second", "events")
    assert list(stored()) == ["second"]


async def test_a_missing_group_is_made_only_on_request(aws):
    options = options_for(aws.server_port)
    assert "create_group=True" in await error_of(CloudWatchLogsHandler("new-group", **options))
    await send(CloudWatchLogsHandler("new-group", "web", create_group=True, **options), "text")
    assert [event["message"] for event in aws.log_events("new-group", "web")] == ["text"]


async def test_a_batch_is_sorted_and_split_by_time(handler, stored):
    now = int(time.time())
    times = {"a": now, "b": now - 3 * DAY, "c": now - 5, "d": now - 3 * DAY - 1, "e": now - DAY}
    assert await send(handler, *(at(*each) for each in times.items())) == []
    assert stored() == times


async def test_only_the_events_in_a_rejected_range_are_given_up(handler, stored):
    now = time.time()
    ages = {"old": 14 * DAY + 60, "older": 14 * DAY + 90, "just in": 14 * DAY - 60}
    ages |= {"now": 0, "new": -3 * 3600, "newer": -4 * 3600}
    given_up = await send(handler, *(at(text, now - age) for text, age in ages.items()))
    assert {each.payload: each.last_error.rpartition(" is ")[2] for each in given_up} == {
        **dict.fromkeys([b"old", b"older"], "over 14 days old"),
        **dict.fromkeys([b"new", b"newer"], "over 2 hours ahead"),
    }
    assert list(stored()) == ["just in", "now"]


async def test_events_past_the_groups_retention_are_given_up(aws, handler):
    aws.answer = lambda action: (200, '{"rejectedLogEventsInfo": {"expiredLogEventEndIndex": 1}}')
    given_up = await send(handler, "kept", at("expired", time.time() - 60))
    assert payloads(given_up) == [b"expired"]


async def test_a_batch_counts_26_bytes_for_each_event(aws, handler, stored):
    texts = [str(number).ljust(2**20 // 100, "x") for number in range(100)]
    assert await send(handler, *texts) == []
    assert list(stored()) == texts
    assert max(len(request["logEvents"]) for request in aws.calls("PutLogEvents")) == 99


@pytest.mark.parametrize("formatter", [None, logging.Formatter()], ids=["dict", "text"])
async def test_a_log_record_keeps_its_own_time(handler, stored, formatter):
    an_hour_ago = int(time.time()) - 3600
    async with make_sender(handler) as sender:
        logs = LogHandler(sender, "events")
        logs.setFormatter(formatter)
        logs.handle(logging.makeLogRecord({"msg": "late", "created": an_hour_ago}))
        sender.enqueue("no record", "events")
    record, other = stored().values()
    assert record == an_hour_ago
    assert other > an_hour_ago + 3500


async def test_only_a_log_records_time_is_read_from_a_payload(handler, stored):
    an_hour_ago = int(time.time()) - 3600
    then = {"time": datetime.fromtimestamp(an_hour_ago, UTC).isoformat()}
    await send(handler, {**then, "level": "INFO", "logger": "shop"}, {**then, "meeting": 7})
    record, other = stored().values()
    assert record == an_hour_ago
    assert other > an_hour_ago + 3500


async def test_time_in_a_spool_does_not_change_an_events_time(aws, handler, stored, tmp_path):
    aws.answer = lambda action: (503, "")
    before = time.time()
    sender = make_sender(handler, spool=tmp_path / "spool.db", shutdown_timeout=0)
    async with sender:
        sender.enqueue("text", "events")
        after = time.time()
    aws.recover()
    assert stored() == {}
    await send(handler, spool=tmp_path / "spool.db")
    assert before - 0.001 <= stored()["text"] <= after + 0.001


async def test_a_dead_letter_keeps_its_channel_key_and_last_error(handler, stored):
    options = {"key": "user-7", "headers": {"batchsender-time": 0}}
    await send_as_dead_letters(handler, ({"n": 1}, options))
    [letter] = map(json.loads, stored("orders"))
    assert (letter["channel"], letter["key"], letter["payload"]) == ("orders", "user-7", {"n": 1})
    assert "no such user" in letter["last_error"]


async def test_a_message_that_it_gave_up_can_be_resubmitted_to_one_with_no_headers(aws, handler):
    given_up = await send(handler, at("ancient", 0))
    stream = aws.create_delivery_stream()
    async with make_sender(FirehoseHandler(stream, **options_for(aws.server_port))) as sender:
        sender.resubmit(given_up)
    assert aws.bucket_of(stream) == b"ancient\n"


@pytest.mark.parametrize(
    ("payload", "channel", "headers", "words"),
    [
        ("", "logs", None, "not empty"),
        (b"\xff", "logs", None, "UTF-8"),
        ("text", "a:b", None, "names no log stream"),
        ("text", "logs", {"batchsender-time": time.time() * 1000}, "use seconds"),
        ("text", "logs", {"batchsender-time": "noon"}, "use seconds"),
    ],
    ids=["empty", "binary", "channel", "milliseconds", "words"],
)
def test_enqueue_refuses_what_cloudwatch_would(aws, payload, channel, headers, words):
    sender = QueueMessageSender()
    sender.add_message_handler(CloudWatchLogsHandler("group", **aws.options))
    with pytest.raises(InvalidMessage, match=words):
        sender.enqueue(payload, channel, headers=headers)


@pytest.mark.parametrize("names", [("",), ("a b",), ("group", "a*"), ("group", "")])
def test_a_wrong_name_is_refused(aws, names):
    with pytest.raises(ConfigurationError):
        CloudWatchLogsHandler(*names, **aws.options)


async def test_a_page_from_a_proxy_confirms_nothing(aws, handler):
    aws.answer = lambda action: (200, "<html>")
    assert "unreadable" in await error_of(handler)


def test_under_gunicorn_each_record_of_each_process_arrives_once(aws, group, tmp_path):
    """The master has sent before it forks, and botocore's own debug records are not shipped."""
    source = f"""
        import logging, os
        from batchsender import BlockingSender
        from batchsender.handlers.cloudwatch import CloudWatchLogsHandler
        from batchsender.logging import LogHandler

        sender = BlockingSender(name="logs")
        sender.add_message_handler(CloudWatchLogsHandler({group!r}, "web", **{aws.options!r}))
        logging.getLogger().addHandler(LogHandler(sender))
        logging.getLogger("botocore").setLevel(logging.DEBUG)
        logging.warning("master")
        assert sender.flush(20)

        def app(environ, start_response):
            logging.warning(environ["PATH_INFO"], extra={{"pid": os.getpid()}})
            start_response("204 No Content", [])
            return []
    """
    paths = [f"/{number}" for number in range(6)]
    with Gunicorn(tmp_path, source, "--preload", "--workers=2") as server:
        for path in paths:
            assert server.request("GET", path).status_code == 204
        server.stop()
    records = [json.loads(event["message"]) for event in aws.log_events(group, "web")]
    assert [record["message"] for record in records] == ["master", *paths]
    assert {record["extra"]["pid"] for record in records[1:]} <= set(server.worker_pids)
