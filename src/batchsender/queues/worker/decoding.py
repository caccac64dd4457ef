"""From a stored envelope to the message that a handler takes."""

import re
from copy import deepcopy

from msgspec.structs import asdict, replace

from ..._core.binding import HandlerBinding
from ..._core.codec import BINARY, JsonCodec, decompress, format_of, is_built_in, kind_of
from ..._core.handler import describe
from ..._core.message import Format, History, Message, history_of
from ..delivery import ENCODED
from ..envelope import Envelope

#: How every version of a stored job begins.
_JOB = re.compile(rb'\{"version":\d+,"job":.*"transaction_id":', re.DOTALL)


def is_a_job(envelope: Envelope, max_bytes: int) -> bool:
    body = envelope.body
    if encoding := envelope.format.content_encoding:
        try:
            body = decompress(body, encoding, max_bytes)
        except Exception:  # Decoding will set it aside, with the reason.
            return False
    return _JOB.match(body) is not None


def message_of(
    envelope: Envelope, channel: str, binding: HandlerBinding, max_bytes: int
) -> Message:
    """The message in the form that the handler takes, encoded no more than once."""
    body, body_format, codec = envelope.body, envelope.format, binding.handler.codec
    headers = envelope.headers and deepcopy(envelope.headers)
    is_marked = bool(headers and headers.pop(ENCODED, None))
    message = Message(
        body, channel, envelope.key, headers or None, body_format, len(body), 0, envelope.id
    )
    if envelope.attempts > 1 or envelope.last_error:
        message._history = History(envelope.attempts - 1, envelope.last_error)
    if is_marked and codec is not None and not is_built_in(codec):
        return binding.adopt(message)
    if is_marked:
        history_of(message).encoded_form = body, body_format

    if body_format.content_encoding:
        body = message.payload = decompress(body, body_format.content_encoding, max_bytes)
        body_format = message.format = format_of(body_format.content_type)
        message._size = len(body)
    if type(codec) is not JsonCodec:  # That one would only make the same bytes again.
        message.payload, message.format = binding.decode(body, body_format, channel), None
    if binding.is_plain and len(body) <= binding.max_size:
        return message
    message = binding.adopt(message)
    if message.format == envelope.format and _is_custom(envelope.format):
        message.payload = envelope.body  # The same codec made it, and `decode` could not undo that.
    if message.format is not None and type(envelope.format) is not Format:
        # A driver's own kind of format has more to pass on, such as AMQP properties.
        message.format = replace(envelope.format, **asdict(message.format))
    return message


def _is_custom(body_format: Format) -> bool:
    content_type = body_format.content_type
    return kind_of(content_type) is None and content_type != BINARY.content_type


def why_undecodable(error: Exception) -> str:
    if isinstance(error, UnicodeError):  # Its own words quote a byte of the payload.
        return "its text is not UTF-8"
    return describe(error).rpartition("\n")[2]
