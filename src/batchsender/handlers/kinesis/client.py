"""The client for Kinesis, which tells a bad record from a failing stream."""

from typing import Any

from ... import BatchSenderError, BatchTooLarge
from ..aws import AwsClient, AwsError
from . import wire
from .transport import PutRecordsTransport

_BAD_RECORD_CODES = {"ValidationException", "InvalidArgumentException"}


class RequestRefused(BatchSenderError):
    """Kinesis called the request invalid. A record may be the cause, but need not be."""


class KinesisClient(AwsClient):
    """Owns the botocore client that all the streams of one handler share."""

    service = "Kinesis"

    def _prepare(self, client: Any) -> None:
        self._transport = PutRecordsTransport(client)

    async def put_records(
        self, stream: str, bodies: list[bytes], keys: list[str]
    ) -> list[wire.Result]:
        """One result for each record, in order."""
        # This is `use` written out, which saves a generator on every request.
        try:
            if self._client is None:
                await self._create()
            reply = await self._transport.send(stream, wire.encode_request(stream, bodies, keys))
            return wire.decode_reply(reply, len(keys))
        except Exception as error:
            raise await self._handle_error(error) from None

    def _translate(self, error: Exception) -> Exception:
        error = super()._translate(error)
        if isinstance(error, AwsError) and error.status == 413:
            return BatchTooLarge("Kinesis refused the request with 413; check the record limits")
        if isinstance(error, AwsError) and error.code in _BAD_RECORD_CODES:
            # Leave out AWS's own text, which quotes the offending record.
            return RequestRefused(
                f"Kinesis refused the request with {error.code}; check the record limits"
            )
        return error
