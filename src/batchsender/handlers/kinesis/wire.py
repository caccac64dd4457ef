"""PutRecords without botocore's walk over every record, which is most of its cost.

botocore serializes a one-record stand-in, and we swap in the real body before it is signed. We
take the reply's body before it is parsed. Signing, credentials and endpoints stay botocore's.
"""

from typing import Any

import msgspec

_BODY = "BatchsenderBody"
_STAND_IN = [{"Data": b"", "PartitionKey": "-"}]


class _Record(msgspec.Struct, rename="pascal", gc=False):
    data: bytes
    partition_key: str


class Result(msgspec.Struct, rename="pascal", gc=False):
    shard_id: str | None = None
    error_code: str | None = None
    error_message: str | None = None

    @property
    def is_stored(self) -> bool:
        return bool(self.shard_id and not self.error_code)


class _Results(msgspec.Struct, rename="pascal"):
    records: list[Result]


_decode_results = msgspec.json.Decoder(_Results).decode


def stream_parameter(stream: str) -> dict[str, str]:
    return {"StreamARN" if stream.startswith("arn:") else "StreamName": stream}


def install(client: Any) -> None:
    """The hooks are the client's alone, so a session that the user shares is not affected."""
    client.meta.events.register("provide-client-params.kinesis.PutRecords", _stow_body)
    client.meta.events.register("before-call.kinesis.PutRecords", _swap_in_body)
    client.meta.events.register("before-parse.kinesis.PutRecords", _take_reply)


async def put_records(
    client: Any, stream: str, bodies: list[bytes], keys: list[str]
) -> list[Result]:
    """One result for each record, in order."""
    target = stream_parameter(stream)
    body = msgspec.json.encode({"Records": list(map(_Record, bodies, keys)), **target})
    reply = await client.put_records(Records=_STAND_IN, **target, **{_BODY: body})
    results = _decode_results(reply[_BODY]).records
    if len(results) != len(keys):
        raise ValueError(f"the reply has {len(results)} results for {len(keys)} records")
    return results


def _stow_body(params: dict[str, Any], context: dict[str, Any], **_: object) -> None:
    context[_BODY] = params.pop(_BODY)


def _swap_in_body(params: dict[str, Any], context: dict[str, Any], **_: object) -> None:
    params["body"] = context.pop(_BODY)


def _take_reply(
    response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: object
) -> None:
    if response_dict["status_code"] < 300:
        customized_response_dict[_BODY], response_dict["body"] = response_dict["body"], b"{}"
