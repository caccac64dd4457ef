"""The client for Firehose, and the JSON of PutRecordBatch."""

from typing import Any

import msgspec

from ..aws import BatchClient, Operation, UnreadableReply


class _Record(msgspec.Struct, rename="pascal", gc=False):
    """One record of a request."""

    data: bytes


class Result(msgspec.Struct, rename="pascal", gc=False):
    """What Firehose did with one record: the id that it gave it, or an error."""

    record_id: str | None = None
    error_code: str | None = None
    error_message: str | None = None


class _Reply(msgspec.Struct, rename="pascal"):
    """The body of a reply."""

    request_responses: list[Result]


def _stand_in(stream: str) -> dict[str, Any]:
    return {"DeliveryStreamName": stream, "Records": [{"Data": b""}]}


def _decode_reply(reply: bytes, count: int) -> list[Result]:
    try:
        results = msgspec.json.decode(reply, type=_Reply).request_responses
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise UnreadableReply("it is not the JSON of PutRecordBatch; check the endpoint") from None
    if len(results) != count:
        raise UnreadableReply(f"it has {len(results)} results for {count} records")
    return results


class FirehoseClient(BatchClient):
    """Owns the botocore client that a handler's streams share."""

    service = "Firehose"
    operation = Operation("PutRecordBatch", _stand_in)
    bad_record_codes = ("ValidationException", "InvalidArgumentException")

    async def put_record_batch(self, stream: str, records: list[bytes]) -> list[Result]:
        """One result for each record, in order."""
        request = {"DeliveryStreamName": stream, "Records": list(map(_Record, records))}
        return await self._post(stream, msgspec.json.encode(request), _decode_reply, records)
