"""The handler's options, and how a batch becomes one request."""

import re
from functools import lru_cache
from typing import Any

from aiobotocore.session import AioSession

from ... import Codec, ConfigurationError, InvalidMessage, Message
from ...toolkit import DEFAULT_CODEC, clear_marks, is_unicode, marked
from ..aws import AwsError, AwsHandler
from ..aws.records import postpone_overflow, records_of
from ..headers import refuse_headers
from .client import MISSING, Event, LogsClient, Rejected
from .events import (
    EVENT_OVERHEAD,
    MAX_REQUEST_BYTES,
    MAX_TEXT_BYTES,
    check_and_fix_the_time,
    event_of,
)

MAX_EVENTS = 10_000
MAX_SPAN_MILLISECONDS = 24 * 3600 * 1000

_GROUP = re.compile(r"[.\-_/#A-Za-z0-9]{1,512}")
_GROUP_RULE = "use the group's name, of 1 to 512 letters, digits, '_', '-', '/', '.' and '#'"
_STREAM = re.compile(r"[^:*]{1,512}")
_STREAM_RULE = "use 1 to 512 characters, with no ':' or '*'"


class CloudWatchLogsHandler(AwsHandler[LogsClient]):
    """Sends batches to Amazon CloudWatch Logs, with PutLogEvents.

    Args:
        log_group: The log group's name.
        stream: The log stream, which is created if it is missing. By default each channel names its
            stream.
        create_group: Create the log group too, if it is missing.
        codec: Encodes each payload.
        session: An aiobotocore session to make clients from.
        **client_options: For botocore, such as `region_name` and `endpoint_url`.
    """

    messaging_system = "aws.cloudwatch_logs"
    max_batch_messages = MAX_EVENTS
    max_batch_bytes = MAX_REQUEST_BYTES
    max_message_bytes = MAX_TEXT_BYTES

    def __init__(
        self,
        log_group: str,
        stream: str | None = None,
        *,
        create_group: bool = False,
        codec: Codec = DEFAULT_CODEC,
        session: AioSession | None = None,
        **client_options: Any,
    ) -> None:
        if not (isinstance(log_group, str) and _GROUP.fullmatch(log_group)):
            raise ConfigurationError(f"log_group={log_group!r} is not valid; {_GROUP_RULE}")
        if stream is not None and not (isinstance(stream, str) and _is_stream(stream)):
            raise ConfigurationError(f"stream={stream!r} is not valid; {_STREAM_RULE}")
        super().__init__(LogsClient, log_group, session, client_options)
        self.log_group = log_group
        self.stream = stream
        self.codec = codec or DEFAULT_CODEC
        self._create_group = create_group

    def check(self, message: Message) -> None:
        if self.stream is None and not _is_stream(message.channel):
            raise InvalidMessage(f"channel {message.channel!r} names no log stream; {_STREAM_RULE}")
        if message.headers:
            refuse_headers(message, "CloudWatch Logs", self.codec)
        check_and_fix_the_time(message)

    async def send_batch(self, messages: list[Message], channel: str) -> list[Message]:
        clear_marks(messages)
        if events := _one_request_of(records_of(messages, event_of)):
            rejected = await self._put(self.stream or channel, list(events.values()))
            if rejected:
                _reject(list(events), rejected)
        return marked(messages)

    async def _put(self, stream: str, events: list[Event]) -> Rejected | None:
        """Asking first would cost a call in each process, and miss a stream that is deleted."""
        client = self._client_for(self.log_group)
        try:
            return await client.put_log_events(self.log_group, stream, events)
        except AwsError as error:
            if error.code != MISSING:
                raise
        await client.create_stream(self.log_group, stream, and_group=self._create_group)
        return await client.put_log_events(self.log_group, stream, events)

    def destination_name(self, channel: str) -> str:
        return f"{self.log_group}:{self.stream or channel}"

    def __repr__(self) -> str:
        return f"CloudWatchLogsHandler({self.log_group!r}, {self.stream!r})"


def _one_request_of(events: dict[Message, Event]) -> dict[Message, Event]:
    """The earliest events that a request can hold, in the order of time. The rest are postponed."""
    times = [event.timestamp for event in events.values()]
    if times != sorted(times):
        events = dict(sorted(events.items(), key=lambda item: item[1].timestamp))
        times.sort()
    while times and times[-1] - times[0] >= MAX_SPAN_MILLISECONDS:
        times.pop()
        message, _ = events.popitem()
        message.postpone()
    sizes = [len(event.text) + EVENT_OVERHEAD for event in events.values()]
    postpone_overflow(events, sizes, MAX_REQUEST_BYTES)
    return events


def _reject(messages: list[Message], rejected: Rejected) -> None:
    ranges = {
        "older than the group's retention": messages[: rejected.expired_log_event_end_index],
        "over 14 days old": messages[: rejected.too_old_log_event_end_index],
    }
    if rejected.too_new_log_event_start_index is not None:
        ranges["over 2 hours ahead"] = messages[rejected.too_new_log_event_start_index :]
    for why, refused in ranges.items():
        for message in refused:
            message.reject(f"CloudWatch Logs rejected the event, because its time is {why}")


@lru_cache(maxsize=1024)
def _is_stream(name: str) -> bool:
    return _STREAM.fullmatch(name) is not None and is_unicode(name)
