"""Messages as a spool needs them: encoded at `enqueue`, and made again from their rows."""

from collections.abc import Mapping
from typing import Any

from ..binding import HandlerBinding, encoding_failed
from ..codec import BINARY, DEFAULT_CODEC, decode, format_of, pack_headers, unpack_headers
from ..errors import BatchSenderError, InvalidMessage
from ..handler import describe
from ..message import Format, Message, is_unicode
from ..settings import SenderSettings

UNWRITTEN, NEEDLESS = 0, -1  # in place of a row's number; the second was sent before its commit
ROW_BYTES = 110  # about what a row and its index entry add to the caller's own data

# seq, id, key, headers, content_type, content_encoding, accepted_at, body
Row = tuple[int, str, str | None, bytes | None, str, str | None, float, bytes]


class SpooledMessage(Message):
    _row: int = UNWRITTEN
    # What is written, kept apart from what a handler may change.
    _body: bytes = b""
    _body_format: Format = BINARY
    _packed_headers: bytes | None = None
    _row_size: int = 0


def size_in_rows(messages: list[SpooledMessage]) -> int:
    return sum([message._row_size for message in messages])


class SpoolBinding(HandlerBinding):
    is_spooled = True

    @staticmethod
    def largest_in(settings: SenderSettings) -> int:
        return min(HandlerBinding.largest_in(settings), settings.max_spool_bytes // 2)

    def wrap(
        self, payload: Any, channel: str, key: str | None, headers: Mapping[str, Any] | None
    ) -> SpooledMessage:
        message = HandlerBinding.wrap(self, payload, channel, key, headers)
        payload, body_format = message.payload, message.format
        body = payload
        if body_format is None:
            # A plain function gets the same value now as it would after a restart.
            try:
                body, body_format = DEFAULT_CODEC.encode(payload, None)
                if body is not payload:
                    payload = decode(body, body_format)
            except BatchSenderError:
                raise
            except Exception as error:
                raise encoding_failed(error, payload, channel) from error
            if len(body) > self.max_size:
                raise self._too_large(len(body), channel)
        if not is_unicode(channel if key is None else channel + key):
            raise InvalidMessage("the channel or key has a lone surrogate; use valid Unicode")
        headers = message.headers
        packed = None if headers is None else pack_headers(headers)
        return SpooledMessage(
            payload,
            channel,
            key,
            headers,
            message.format,
            len(body),
            0.0,
            message.id,
            None,
            UNWRITTEN,
            body,
            body_format,
            packed,
            ROW_BYTES + len(body) + 2 * len(channel) + len(key or "") + len(packed or ""),
        )

    def restore(self, rows: list[Row], channel: str, latest: float) -> list[SpooledMessage]:
        """One that this handler cannot take has a `last_error`. None is newer than `latest`."""
        messages = []
        is_encoded = self.handler.codec is not None
        for seq, id_, key, headers, content_type, encoding, accepted_at, body in rows:
            body_format, size = format_of(content_type, encoding), len(body)
            moment = accepted_at if accepted_at < latest else latest
            message = SpooledMessage(
                body, channel, key, None, body_format, size, moment, id_, None, seq
            )
            try:
                if headers is not None:
                    message.headers = unpack_headers(headers)
                if not is_encoded:
                    message.payload, message.format = decode(body, body_format), None
                self.recheck(message)
            except Exception as error:
                message.reject(f"it could not be taken from the spool: {describe(error)}")
            messages.append(message)
        return messages
