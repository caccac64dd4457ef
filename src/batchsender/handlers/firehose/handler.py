"""The handler's options, its checks, and how messages become records."""

import re
from functools import lru_cache
from typing import Any

from aiobotocore.session import AioSession

from ... import Codec, ConfigurationError, EncodeError, InvalidMessage, Message
from ...toolkit import BINARY, DEFAULT_CODEC, clear_marks, kind_of, marked
from ..aws import AwsHandler
from ..aws.records import envelope_of, plain_payload, postpone_overflow, records_of
from ..headers import refuse_headers
from ..json_values import is_json, on_one_line
from .client import FirehoseClient, Result

MAX_RECORDS = 500
MAX_RECORD_BYTES = 1000 * 1024
MAX_REQUEST_BYTES = 4_000_000
#: Firehose's own de-aggregation leaves a record whole if it has more lines than this.
MAX_LINES_IN_A_PACK = 500
MAX_PACKED_MESSAGES = 10_000

_STREAM = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_STREAM_RULE = "use the stream's name, of 1 to 64 letters, digits, '_', '.' and '-'"
_DESTINATION_TROUBLE = ("ServiceUnavailable", "InternalFailure")
_NEWLINE = ord("\n")  # Bytes are searched much faster for a number than for other bytes.


class FirehoseHandler(AwsHandler[FirehoseClient]):
    """Sends batches to Amazon Data Firehose, with PutRecordBatch.

    Args:
        stream: The Firehose stream. By default each channel names its stream.
        newline: Make each message one line. False leaves its bytes as they are.
        pack: Put many lines in one record, since Firehose bills each record in steps of 5 KB.
        codec: Encodes each payload.
        session: An aiobotocore session to make clients from.
        **client_options: For botocore, such as `region_name` and `endpoint_url`.
    """

    messaging_system = "aws.firehose"
    max_batch_bytes = MAX_REQUEST_BYTES
    ordering = "resend_after_failure"

    def __init__(
        self,
        stream: str | None = None,
        *,
        newline: bool = True,
        pack: bool = False,
        codec: Codec = DEFAULT_CODEC,
        session: AioSession | None = None,
        **client_options: Any,
    ) -> None:
        if stream is not None and not (isinstance(stream, str) and _is_stream(stream)):
            raise ConfigurationError(f"stream={stream!r} is not valid; {_STREAM_RULE}")
        if pack and not newline:
            raise ConfigurationError("packed messages need newlines between them; drop one option")
        super().__init__(FirehoseClient, stream or "", session, client_options)
        self.stream = stream
        self.codec = codec or DEFAULT_CODEC
        self.max_batch_messages = MAX_PACKED_MESSAGES if pack else MAX_RECORDS
        self.max_message_bytes = MAX_RECORD_BYTES - 1 if newline else MAX_RECORD_BYTES
        self._newline = newline
        self._pack = pack

    def check(self, message: Message) -> None:
        if self.stream is None and not _is_stream(message.channel):
            raise InvalidMessage(f"channel {message.channel!r} names no stream; {_STREAM_RULE}")
        if message.headers:
            refuse_headers(message, "Firehose", self.codec)
        if self._newline:
            self._line_of(message)

    async def send_batch(self, messages: list[Message], channel: str) -> list[Message]:
        clear_marks(messages)
        parts = records_of(messages, self._line_of if self._newline else _payload_of)
        postpone_overflow(parts, map(len, parts.values()), MAX_REQUEST_BYTES)
        if parts:
            await self._put(self.destination_name(channel), parts)
        return marked(messages)

    async def _put(self, stream: str, parts: dict[Message, bytes]) -> None:
        packs = _packs_of(parts) if self._pack else []
        records = [b"".join(map(parts.__getitem__, pack)) for pack in packs] or [*parts.values()]
        results = await self._client_for(stream).put_record_batch(stream, records)
        messages = list(parts)
        for index, result in enumerate(results):
            if result.error_code or not result.record_id:
                _mark_failed(packs[index] if packs else [messages[index]], result)

    def _line_of(self, message: Message) -> bytes:
        """Raises InvalidMessage for a payload that a reader would take for several messages."""
        limit = self.max_message_bytes
        line = envelope_of(message, limit) if message.is_dead_letter else None
        line = line or plain_payload(message, limit)
        if _NEWLINE in line:
            line = _without_newlines(line, (message.format or BINARY).content_type)
        return line + b"\n"

    def __repr__(self) -> str:
        return f"FirehoseHandler({self.stream!r})"


def _payload_of(message: Message[bytes]) -> bytes:
    return message.payload


def _without_newlines(payload: bytes, content_type: str) -> bytes:
    line = payload.removesuffix(b"\n")
    if _NEWLINE not in line:
        return line
    if kind_of(content_type) != "text" and is_json(line):
        return on_one_line(line)
    raise EncodeError(
        "the payload has a newline inside, so a reader would take it for several messages; "
        "put it in a dict, or pass newline=False to the FirehoseHandler"
    )


def _packs_of(lines: dict[Message, bytes]) -> list[list[Message]]:
    """The messages of each record. The fewer the records, the less is lost to rounding."""
    packs: list[list[Message]] = []
    room = 0
    for message, line in lines.items():
        if len(line) > room or len(packs[-1]) == MAX_LINES_IN_A_PACK:
            packs.append([])
            room = MAX_RECORD_BYTES
        packs[-1].append(message)
        room -= len(line)
    return packs


def _mark_failed(messages: list[Message], result: Result) -> None:
    reason = f"Firehose answered {result.error_code}: {result.error_message}"
    is_destinations = (result.error_code or "").startswith(_DESTINATION_TROUBLE)
    for message in messages:
        (message.defer if is_destinations else message.fail)(reason)


@lru_cache(maxsize=1024)
def _is_stream(name: str) -> bool:
    return _STREAM.fullmatch(name) is not None
