"""Messages as a spool needs them: encoded at `enqueue`, and made again from their rows."""

from collections.abc import Mapping
from typing import Any, cast

from ..binding import HandlerBinding, encoding_failed
from ..codec import BINARY, DEFAULT_CODEC, JSON, format_of, pack_headers, unpack_headers
from ..errors import BatchSenderError, EncodeError, InvalidMessage
from ..handler import describe
from ..message import Format, Message, is_unicode
from ..payload_types import PayloadType, is_the_same
from ..settings import SenderSettings
from ..sizes import SizeSampler, deep_size

#: The `_row` of a message that waits to be written.
UNWRITTEN = 0
#: The `_row` of a message that needs none, because it was confirmed or withdrawn first.
SKIPPED = -1
#: About what a row and its index entry add to the caller's own data.
ROW_BYTES = 110

#: seq, id, key, headers, content_type, content_encoding, accepted_at, body
Row = tuple[int, str, str | None, bytes | None, str, str | None, float, bytes]


class SpooledMessage(Message):
    """A message with what its row needs. Only the writer thread changes `_row`."""

    #: The `seq` of its row, or UNWRITTEN or SKIPPED.
    _row: int = UNWRITTEN
    # These are kept apart from the payload and the headers, which a handler may change.
    _body: bytes = b""
    _body_format: Format = BINARY
    _packed_headers: bytes | None = None
    _row_size: int = 0
    #: The holder of its row, so that a repair can write the row again in its place.
    _holder: int = 0
    #: The type as which its body was decoded.
    _decoded_as: PayloadType | None = None
    _is_resubmitted: bool = False


def spooled(messages: list[Message]) -> list[SpooledMessage]:
    """Every message of a sender with a spool is one, but the engine's types cannot say so."""
    return cast("list[SpooledMessage]", messages)


def is_unwritten(message: Message) -> bool:
    return cast(SpooledMessage, message)._row == UNWRITTEN


def unwritten_among(messages: list[Message]) -> list[Message]:
    return [message for message in spooled(messages) if message._row == UNWRITTEN]


def size_of_bodies(messages: list[SpooledMessage]) -> int:
    """This is what a message counts as while it is only on disk."""
    return sum([len(message._body) for message in messages])


def size_in_rows(messages: list[SpooledMessage]) -> int:
    return sum([message._row_size for message in messages])


class SpoolBinding(HandlerBinding):
    """`wrap` runs on the caller's thread, and `restore` on the writer's. Neither takes the lock."""

    is_spooled = True

    @staticmethod
    def largest_in(settings: SenderSettings) -> int:
        return min(HandlerBinding.largest_in(settings), settings.max_spool_bytes // 2)

    def wrap(
        self,
        payload: Any,
        channel: str,
        key: str | None,
        headers: Mapping[str, Any] | None,
        sampler: SizeSampler | None = None,
    ) -> SpooledMessage:
        return self._with_a_row(HandlerBinding.wrap(self, payload, channel, key, headers, sampler))

    def renew(self, old: Message) -> SpooledMessage:
        message = self._with_a_row(super().renew(old))
        message._is_resubmitted = True
        return message

    def _with_a_row(self, message: Message) -> SpooledMessage:
        payload, channel, key = message.payload, message.channel, message.key
        body = payload
        payload_type = self.type_of(channel)
        body_format = message.format
        if body_format is None:
            # A plain function gets the same value now as it would after a restart.
            try:
                body, body_format = DEFAULT_CODEC.encode(payload, None)
                if body is not payload:
                    payload = self.decode(body, body_format, channel)
            except BatchSenderError:
                raise
            except Exception as error:
                raise encoding_failed(error, payload, channel) from error
            if payload_type is not None and not is_the_same(message.payload, payload):
                raise EncodeError(
                    f"this {type(message.payload).__name__} would not come back equal from the "
                    f"spool as a {payload_type.name}; give each field its exact type, and use a "
                    "union of tagged types for subclasses"
                )
            if len(body) > self.max_size:
                self._check_size(len(body), len(body), channel)
            if self._check is not None and payload is not message.payload:
                message.payload = payload  # The handler must accept what it will really get.
                self._check(message)
        if not is_unicode(channel if key is None else channel + key):
            raise InvalidMessage("the channel or key has a lone surrogate; use valid Unicode")
        headers = message.headers
        packed = None if headers is None else pack_headers(headers)
        row_size = ROW_BYTES + len(body) + 2 * len(channel) + len(key or "") + len(packed or "")
        size = message._size + len(packed or "") + (0 if body is payload else len(body))
        return SpooledMessage(
            payload,
            channel,
            key,
            headers,
            message.format,
            size,
            0.0,
            message.id,
            None,
            UNWRITTEN,
            body,
            body_format,
            packed,
            row_size,
            0,
            payload_type,
        )

    def ready_for_a_call(self, messages: list[Message]) -> list[Message]:
        """A channel may get its type after the start, when its stored messages are in memory."""
        channel = messages[0].channel
        payload_type = self.type_of(channel)
        if payload_type is None or self.handler.codec is not None:
            return messages
        for message in spooled(messages):
            if message._decoded_as is not payload_type:
                try:
                    message.payload = payload_type.decode(message._body, message._body_format)
                    message._decoded_as = payload_type
                except Exception as error:
                    message.reject(f"it could not be taken from the spool: {describe(error)}")
        return [message for message in messages if message.verdict is None]

    def restore(
        self, rows: list[Row], channel: str, holder: int, latest: float, room: int
    ) -> list[SpooledMessage]:
        """Make a message of each row, and reject any that this handler cannot take.

        None counts as accepted after `latest`, since the clock of the sender that wrote it may
        have been ahead. It stops once the messages fill `room`, since decoding makes them larger.
        """
        messages = []
        is_encoded = self.handler.codec is not None
        sampler = SizeSampler(self._buffer_bytes)
        payload_type = self.type_of(channel)
        for seq, id_, key, headers, content_type, encoding, accepted_at, body in rows:
            body_format = format_of(content_type, encoding)
            moment = accepted_at if accepted_at < latest else latest
            message = SpooledMessage(
                body, channel, key, None, body_format, len(body), moment, id_, None, seq
            )
            message._body = body
            message._body_format = body_format
            message._packed_headers = headers
            message._holder = holder
            message._decoded_as = payload_type
            try:
                # SQLite cannot tell that the last page of a large body was zeroed.
                if body[-1:] == b"\0" and body_format == JSON:
                    raise ValueError("its JSON ends in a zero byte, so the file has damaged it")
                if headers is not None:
                    message.headers = unpack_headers(headers)
                if not is_encoded:
                    message.payload = self.decode(body, body_format, channel)
                    message.format = None
                self.recheck(message)
                # The limits were for the body. From here on the size is that in memory.
                if message.payload is not body:
                    message._size += sampler.estimate(message.payload)
                if key is not None:
                    message._size += len(key)
                if headers is not None:
                    message._size += len(headers) + deep_size(message.headers, self._buffer_bytes)
            except Exception as error:
                message.reject(f"it could not be taken from the spool: {describe(error)}")
            messages.append(message)
            room -= message._size
            if room <= 0:
                break
        return messages
