"""`send` and routes reach Firehose, CloudWatch Logs and SNS by the same URLs."""

import asyncio

import pytest

from batchsender.jobs.routes import MessageRoute
from batchsender.queues import open_queue

from ..handlers.aws import options_for
from ..jobs.relay import relay, send
from ..support.kinesis import CREDENTIALS


@pytest.fixture
def environment(aws, monkeypatch):
    variables = {**aws.endpoints, "AWS_DEFAULT_REGION": "us-east-1", **CREDENTIALS}
    for name, value in variables.items():
        monkeypatch.setenv(name.upper(), value)


@pytest.fixture(params=["firehose", "cloudwatch", "sns"])
def destination(request, aws):
    """A URL, and a function that lists what has arrived there."""
    if request.param == "firehose":
        stream = aws.create_delivery_stream()
        return f"firehose://{stream}", lambda: aws.bucket_of(stream).decode().splitlines()
    if request.param == "cloudwatch":
        group = aws.create_log_group()
        return f"cloudwatch://{group}:web", lambda: [
            event["message"] for event in aws.log_events(group, "web")
        ]
    topic = aws.create_topic()
    return f"sns://{topic}", lambda: [message["Body"] for message in aws.published(topic)]


def test_send_delivers_each_value(cli, environment, destination):
    url, arrived = destination
    assert cli("send", "-", "--url", url, stdin=b'{"n":1}\n{"n":\n2}').code == 0
    assert sorted(text.replace("\n", "") for text in arrived()) == ['{"n":1}', '{"n":2}']


def test_send_keeps_the_order_of_a_file_on_a_fifo_topic(cli, environment, aws):
    topic = aws.create_topic(fifo=True)
    aws.failures["1"] = ("InternalError", "No.", False)
    assert cli("send", "-", "--url", f"sns://{topic}", stdin=b"1\n2\n3").code == 0
    assert [message["Body"] for message in aws.published(topic)] == ["1", "2", "3"]


def test_a_route_delivers_each_message(aws, destination):
    async def run():
        queue = open_queue("memory://")
        await send(queue, "a", {"n": 1})
        await relay(queue, [MessageRoute("r", "a", url, options=options_for(aws.server_port))])

    url, arrived = destination
    asyncio.run(run())
    assert arrived() == ['{"n":1}']
