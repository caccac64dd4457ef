"""The client for Kinesis, which tells a record's faults from the stream's."""

from typing import Any

from ... import BatchSenderError, BatchTooLarge
from ..aws import AwsClient, AwsError
from . import wire

_BAD_RECORD_CODES = {"ValidationException", "InvalidArgumentException"}


class RequestRefused(BatchSenderError):
    """A record may be the cause, but these codes have other causes too."""


class Client(AwsClient):
    service = "Kinesis"

    def _prepare(self, client: Any) -> None:
        wire.install(client)

    def _translate(self, error: Exception) -> Exception:
        error = super()._translate(error)
        if isinstance(error, AwsError) and error.status == 413:
            return BatchTooLarge("Kinesis refused the request with 413; check the record limits")
        if isinstance(error, AwsError) and error.code in _BAD_RECORD_CODES:
            # AWS's own text quotes the offending record.
            return RequestRefused(
                f"Kinesis refused the request with {error.code}; check the record limits"
            )
        return error
