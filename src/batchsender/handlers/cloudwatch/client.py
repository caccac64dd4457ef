"""The client for CloudWatch Logs, and the JSON of PutLogEvents."""

from typing import Any

import msgspec

from ... import DestinationError
from ..aws import AwsError, BatchClient, Operation, UnreadableReply

MISSING = "ResourceNotFoundException"


class Event(msgspec.Struct, gc=False):
    """One log event. Its time is in milliseconds since 1970, and its text is valid UTF-8."""

    timestamp: int
    text: bytes


class _JsonEvent(msgspec.Struct, gc=False):
    """One event of a request."""

    timestamp: int
    message: str


class Rejected(msgspec.Struct, rename="camel"):
    """The ranges of a request's events that were not stored. Each end is exclusive."""

    too_old_log_event_end_index: int = 0
    expired_log_event_end_index: int = 0
    too_new_log_event_start_index: int | None = None


class _Reply(msgspec.Struct, rename="camel"):
    """The body of a reply."""

    rejected_log_events_info: Rejected | None = None


def _stand_in(target: str) -> dict[str, Any]:
    group, _, stream = target.partition(":")
    events = [{"timestamp": 0, "message": "-"}]
    return {"logGroupName": group, "logStreamName": stream, "logEvents": events}


def _decode_reply(reply: bytes, count: int) -> Rejected | None:
    try:
        return msgspec.json.decode(reply, type=_Reply).rejected_log_events_info
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise UnreadableReply("it is not the JSON of PutLogEvents; check the endpoint") from None


class LogsClient(BatchClient):
    """Owns the botocore client that a handler's log streams share."""

    service = "CloudWatch Logs"
    botocore_name = "logs"
    operation = Operation("PutLogEvents", _stand_in)
    bad_record_codes = ("InvalidParameterException", "ValidationException")

    async def put_log_events(self, group: str, stream: str, events: list[Event]) -> Rejected | None:
        request = {
            "logGroupName": group,
            "logStreamName": stream,
            "logEvents": [_JsonEvent(event.timestamp, event.text.decode()) for event in events],
        }
        texts = [event.text for event in events]
        target = f"{group}:{stream}"  # Neither name can hold a colon.
        return await self._post(target, msgspec.json.encode(request), _decode_reply, texts)

    async def create_stream(self, group: str, stream: str, *, and_group: bool) -> None:
        if await self._create("create_log_stream", logGroupName=group, logStreamName=stream):
            return
        if not and_group:
            raise DestinationError(
                f"the log group {group!r} does not exist; create it, "
                "or pass create_group=True to the CloudWatchLogsHandler"
            )
        await self._create("create_log_group", logGroupName=group)
        await self._create("create_log_stream", logGroupName=group, logStreamName=stream)

    async def _create(self, method: str, **names: str) -> bool:
        """Return False if the group is missing. Another process may have made the thing first."""
        try:
            async with self.use() as client:
                await getattr(client, method)(**names)
        except AwsError as error:
            if error.code == MISSING:
                return False
            if error.code != "ResourceAlreadyExistsException":
                raise
        return True
