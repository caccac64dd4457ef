"""The JSON of PutRecords. botocore's walk over every record would cost several times as much."""

import msgspec

from ..aws import UnreadableReply


class _Record(msgspec.Struct, rename="pascal", gc=False):
    """One record of a request."""

    data: bytes
    partition_key: str


class Result(msgspec.Struct, rename="pascal", gc=False):
    """What Kinesis did with one record: the shard that stored it, or an error."""

    shard_id: str | None = None
    error_code: str | None = None
    error_message: str | None = None

    @property
    def is_stored(self) -> bool:
        return bool(self.shard_id and not self.error_code)


class _Results(msgspec.Struct, rename="pascal"):
    """The body of a reply."""

    records: list[Result]


_decode_results = msgspec.json.Decoder(_Results).decode


def stream_parameter(stream: str) -> dict[str, str]:
    return {"StreamARN" if stream.startswith("arn:") else "StreamName": stream}


def encode_request(stream: str, bodies: list[bytes], keys: list[str]) -> bytes:
    records = list(map(_Record, bodies, keys))
    return msgspec.json.encode({"Records": records, **stream_parameter(stream)})


def decode_reply(reply: bytes, count: int) -> list[Result]:
    """One result for each of the `count` records, in order."""
    try:
        results = _decode_results(reply).records
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise UnreadableReply("it is not the JSON of PutRecords; check the endpoint") from None
    if len(results) != count:
        raise UnreadableReply(f"it has {len(results)} results for {count} records")
    return results
