"""What the tests of the handlers for Firehose, CloudWatch Logs and SNS share."""

import dataclasses
import json

import pytest
from aiobotocore.session import AioSession

from batchsender import GlobalMessageHandler
from batchsender.testing import FaultyProxy, HandlerContract

from ..support.helpers import make_sender
from ..support.http_endpoint import QUICK
from ..support.kinesis import client_options

#: It has botocore's models cached, which saves each test from loading them.
SESSION = AioSession()


def options_for(port):
    return {**client_options(port), "session": SESSION}


class AwsContract(HandlerContract):
    @pytest.fixture
    def faults(self, aws):
        with FaultyProxy(aws.server_port) as proxy:
            yield proxy


def payload_in(text):
    """A dead letter's payload is in an envelope."""
    return json.loads(text)["payload"] if text.startswith('{"id":') else text


async def send(handler, *messages, channel="events", **settings):
    """Each is a payload, or a payload and options for `enqueue`. Return those that are given up."""
    given_up = []
    sender = make_sender(handler, **{"retry": QUICK, "on_failure": given_up.extend, **settings})
    for message in messages:
        payload, options = message if isinstance(message, tuple) else (message, {})
        sender.enqueue(payload, channel, **options)
    async with sender:
        assert await sender.wait_for_idle(20)
    return given_up


async def send_as_dead_letters(handler, *messages):
    first = GlobalMessageHandler(lambda batch: [each.reject("no such user") for each in batch])
    await send(first, *messages, channel="orders", on_failure=handler)


async def error_of(handler, payload="s3cret payload", channel="events"):
    """The last error of a message that the destination keeps failing."""
    retry = dataclasses.replace(QUICK, max_attempts=1)
    given_up = await send(handler, payload, channel=channel, retry=retry)
    return given_up[0].last_error
