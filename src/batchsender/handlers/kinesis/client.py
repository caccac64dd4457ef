"""The client for Kinesis, which tells a bad record from a failing stream."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any

import msgspec

from ... import BatchSenderError, BatchTooLarge
from ..aws import AwsClient, AwsError
from . import wire
from .transport import PutRecordsTransport

_BAD_RECORD_CODES = {"ValidationException", "InvalidArgumentException"}
#: A shorter key or payload could be in any sentence by chance, so it counts only in quotes.
_SHORTEST_QUOTATION = 4
#: This much of a payload's start is looked for. A multiple of 3 begins its base64 too.
_START_BYTES = 12


class RequestRefused(BatchSenderError):
    """Kinesis called the request invalid. A record may be the cause, but need not be."""


def _keep_every_field(
    response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: object
) -> None:
    """An older botocore does not know `RecordDistributionStrategy`, and would drop it."""
    if response_dict["status_code"] < 300:
        customized_response_dict.update(msgspec.json.decode(response_dict["body"]))


class KinesisClient(AwsClient):
    """Owns the botocore client that a handler's streams in one region share."""

    service = "Kinesis"

    def _prepare(self, client: Any) -> None:
        self._transport = PutRecordsTransport(client)
        client.meta.events.register("before-parse.kinesis.DescribeStreamSummary", _keep_every_field)

    async def put_records(
        self, stream: str, bodies: list[bytes], keys: list[str]
    ) -> list[wire.Result]:
        """One result for each record, in order."""
        # This is `use` written out, which saves a generator on every request.
        try:
            with self._usable() or await self._renew():
                request = wire.encode_request(stream, bodies, keys)
                reply = await self._transport.send(stream, request)
            return wire.decode_reply(reply, len(keys))
        except Exception as error:
            raise self._translate(error, bodies, keys) from None

    def _translate(
        self, error: Exception, bodies: Sequence[bytes] = (), keys: Sequence[str] = ()
    ) -> Exception:
        error = super()._translate(error)
        if isinstance(error, AwsError) and error.status == 413:
            return BatchTooLarge("Kinesis refused the request with 413; check the record limits")
        if isinstance(error, AwsError) and error.code in _BAD_RECORD_CODES:
            if _quotes_a_record(error.explanation, bodies, keys):
                return RequestRefused(
                    f"Kinesis refused the request with {error.code}, in words that quote a "
                    "record; check the record limits"
                )
            return RequestRefused(str(error))
        return error


def _quotes_a_record(text: str, bodies: Sequence[bytes], keys: Sequence[str]) -> bool:
    starts = [bytes(body[:_START_BYTES]) for body in bodies]
    pieces = {key.partition("\n")[0] for key in keys}
    pieces.update(start.decode(errors="ignore") for start in starts)
    pieces.update(b64encode(start).decode() for start in starts)
    return any(
        piece in text if len(piece) >= _SHORTEST_QUOTATION else f"'{piece}'" in text
        for piece in pieces
    )
