"""The client for Kinesis."""

from typing import Any

import msgspec

from ..aws import BatchClient, Operation
from . import wire


def _stand_in(stream: str) -> dict[str, Any]:
    return {"Records": [{"Data": b"", "PartitionKey": "-"}], **wire.stream_parameter(stream)}


def _keep_every_field(
    response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: object
) -> None:
    """An older botocore does not know `RecordDistributionStrategy`, and would drop it."""
    if response_dict["status_code"] < 300:
        customized_response_dict.update(msgspec.json.decode(response_dict["body"]))


class KinesisClient(BatchClient):
    """Owns the botocore client that a handler's streams in one region share."""

    service = "Kinesis"
    operation = Operation("PutRecords", _stand_in)
    bad_record_codes = ("ValidationException", "InvalidArgumentException")

    def _prepare(self, client: Any) -> None:
        super()._prepare(client)
        client.meta.events.register("before-parse.kinesis.DescribeStreamSummary", _keep_every_field)

    async def put_records(
        self, stream: str, bodies: list[bytes], keys: list[str]
    ) -> list[wire.Result]:
        """One result for each record, in order."""
        request = wire.encode_request(stream, bodies, keys)
        return await self._post(stream, request, wire.decode_reply, bodies, keys)
