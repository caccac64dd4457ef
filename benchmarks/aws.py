"""The client's CPU for Firehose, CloudWatch Logs and SNS, against a canned server."""

import json
import logging
import threading
from base64 import b64decode
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

from aiobotocore.session import AioSession

from batchsender import BlockingSender, SenderSettings
from batchsender.handlers.cloudwatch import CloudWatchLogsHandler
from batchsender.handlers.firehose import FirehoseHandler
from batchsender.handlers.sns import SnsHandler
from batchsender.logging import LogHandler
from tests.support.kinesis import client_options

from .harness import (
    batches,
    compare,
    enqueue_all,
    in_a_new_process,
    numbered_dicts,
    sender_to,
    timing,
)

WARM_UP = 1000
TOPIC = "arn:aws:sns:us-east-1:123456789012:events"

dumps = json.JSONEncoder(separators=(",", ":")).encode  # This is json.dumps at its fastest.


class Answering(BaseHTTPRequestHandler):
    """Accepts everything, and adds each message's text to the server's `texts`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        answer = self.answer_json if "X-Amz-Target" in self.headers else self.answer_sns
        reply = answer(body).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def answer_json(self, body):
        request = json.loads(body)
        if records := request.get("Records"):
            data = b"".join(b64decode(record["Data"]) for record in records)
            self.server.texts.extend(data.decode().splitlines())
            results = [{"RecordId": "r" * 224}] * len(records)
            return dumps({"FailedPutCount": 0, "RequestResponses": results})
        self.server.texts.extend([event["message"] for event in request.get("logEvents", ())])
        return dumps({"nextSequenceToken": "4" * 56})

    def answer_sns(self, body):
        fields = parse_qsl(body.decode())
        self.server.texts.extend([value for name, value in fields if name.endswith(".Message")])
        members = "".join(
            f"<member><Id>{value}</Id><MessageId>{'m' * 36}</MessageId></member>"
            for name, value in fields
            if name.endswith(".Id")
        )
        result = (
            f"<PublishBatchResult><Failed/><Successful>{members}</Successful></PublishBatchResult>"
        )
        return f"<PublishBatchResponse>{result}</PublishBatchResponse>"

    def log_message(self, *_):
        pass


class CannedAws(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def canned_aws():
    with CannedAws(("127.0.0.1", 0), Answering) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def compare_on_a_canned_server(title, contestants, count, rounds):
    def run(contestant):
        server.texts = []
        figures = in_a_new_process(contestant, client_options(server.server_port), count)
        # A structured log record has the text as its message.
        texts = [json.loads(text).get("message", text) for text in server.texts]
        assert sorted(texts) == ([] if contestant is logging_alone else expected)
        return figures

    expected = list(map(dumps, numbered_dicts(WARM_UP + count)))
    with canned_aws() as server:
        return compare(title, contestants, rounds, run)


async def timed(send, count, prepare=lambda event: event):
    events = list(map(prepare, numbered_dicts(WARM_UP + count)))
    await send(batches(events[:WARM_UP]))
    chunks = batches(events[WARM_UP:])
    with timing(count) as figures:
        await send(chunks)
    return figures


async def ours(make_handler, options, count):
    async with sender_to(make_handler(**options)) as sender:
        return await timed(partial(enqueue_all, sender), count)


async def put_record_batch(options, count):
    async def send(chunks):
        for chunk in chunks:
            records = [{"Data": f"{dumps(event)}\n".encode()} for event in chunk]
            reply = await client.put_record_batch(DeliveryStreamName="stream", Records=records)
            assert reply["FailedPutCount"] == 0

    async with AioSession().create_client("firehose", **options) as client:
        return await timed(send, count)


def firehose(rounds):
    contestants = {
        "batchsender": partial(ours, FirehoseHandler),
        "json.dumps, put_record_batch": put_record_batch,
        "batchsender, packed": partial(ours, partial(FirehoseHandler, pack=True)),
    }
    return compare_on_a_canned_server("Firehose", contestants, 50_000, rounds)


async def log_to(handler, count):
    async def send(chunks):
        for chunk in chunks:
            for line in chunk:
                logger.info(line)
        handler.flush()

    logger = logging.getLogger("shop")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    return await timed(send, count, dumps)


async def our_log_handler(options, count, formatter=None):
    # watchtower's queue has no bound, and a LogHandler drops records when its sender is full.
    sender = BlockingSender(SenderSettings(max_pending=count))
    sender.add_message_handler(CloudWatchLogsHandler("group", **options))
    handler = LogHandler(sender, flush_timeout=60)
    handler.setFormatter(formatter)
    with sender:
        return await log_to(handler, count)


async def watchtowers_handler(options, count):
    import boto3
    import watchtower

    client = boto3.client("logs", **options)
    handler = watchtower.CloudWatchLogHandler(
        "group", "logs", boto3_client=client, create_log_group=False
    )
    return await log_to(handler, count)


async def logging_alone(options, count):
    """What every handler costs: making and formatting a record."""
    handler = logging.NullHandler()
    handler.handle = handler.format
    return await log_to(handler, count)


def cloudwatch(rounds):
    contestants = {
        "batchsender": partial(our_log_handler, formatter=logging.Formatter()),
        "watchtower": watchtowers_handler,
        "batchsender, as JSON": our_log_handler,
        "logging alone, sending nothing": logging_alone,
    }
    return compare_on_a_canned_server("CloudWatch Logs", contestants, 30_000, rounds)


async def publish_batch(options, count):
    async def send(chunks):
        for chunk in chunks:
            for ten in batches(chunk, 10):
                entries = [{"Id": str(n), "Message": dumps(event)} for n, event in enumerate(ten)]
                reply = await client.publish_batch(
                    TopicArn=TOPIC, PublishBatchRequestEntries=entries
                )
                assert not reply["Failed"]

    async with AioSession().create_client("sns", **options) as client:
        return await timed(send, count)


def sns(rounds):
    contestants = {
        "batchsender": partial(ours, partial(SnsHandler, TOPIC)),
        "json.dumps, publish_batch": publish_batch,
    }
    return compare_on_a_canned_server("SNS", contestants, 5000, rounds)
