"""The client for one batch operation, which tells a bad record from a failing destination."""

from base64 import b64encode
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from ... import BatchSenderError, BatchTooLarge
from .client import AwsClient
from .errors import AwsError
from .transport import Operation, Transport

Reply = TypeVar("Reply")

#: A shorter key or payload could be in any sentence by chance, so it counts only in quotes.
_SHORTEST_QUOTATION = 4
#: This much of a payload's start is looked for. A multiple of 3 begins its base64 too.
_START_BYTES = 12


class RequestRefused(BatchSenderError):
    """The service called the request invalid. A record may be the cause, but need not be."""


class BatchClient(AwsClient):
    """Owns a botocore client, and the transport for one operation on it."""

    operation: Operation
    #: The error codes that a bad record can cause.
    bad_record_codes: tuple[str, ...]
    #: The error codes that mean what the status 413 does.
    too_large_codes: tuple[str, ...] = ()

    def _prepare(self, client: Any) -> None:
        self._transport = Transport(client, self.operation)

    async def _post(
        self,
        target: str,
        request: bytes,
        decode: Callable[[bytes, int], Reply],
        bodies: Sequence[bytes],
        texts: Sequence[str] = (),
    ) -> Reply:
        """Send `request`, and return what `decode` makes of the reply and the number of `bodies`.

        No error quotes the `bodies`, or the `texts`, which are the records' keys and headers.
        """
        # This is `use` written out, which saves a generator on every request.
        try:
            with self._usable() or await self._renew():
                reply = await self._transport.send(target, request)
            return decode(reply, len(bodies))
        except Exception as error:
            raise self._translate(error, bodies, texts) from None

    def _translate(
        self, error: Exception, bodies: Sequence[bytes] = (), texts: Sequence[str] = ()
    ) -> Exception:
        error = super()._translate(error)
        if not isinstance(error, AwsError):
            return error
        refused = f"{self.service} refused the request with"
        if error.status == 413 or error.code in self.too_large_codes:
            cause = 413 if error.status == 413 else error.code
            return BatchTooLarge(f"{refused} {cause}; check the record limits")
        if error.code not in self.bad_record_codes:
            return error
        if quotes_a_record(error.explanation, bodies, texts):
            return RequestRefused(
                f"{refused} {error.code}, in words that quote a record; check the record limits"
            )
        return RequestRefused(str(error))


def quotes_a_record(text: str, bodies: Iterable[bytes], texts: Iterable[str]) -> bool:
    starts = [bytes(body[:_START_BYTES]) for body in bodies]
    pieces = {each.partition("\n")[0] for each in texts}
    pieces.update(start.decode(errors="ignore") for start in starts)
    pieces.update(b64encode(start).decode() for start in starts)
    return any(
        piece in text if len(piece) >= _SHORTEST_QUOTATION else f"'{piece}'" in text
        for piece in pieces
    )
