"""The handler's options, and the checks that it makes in `enqueue`."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from aiobotocore.session import AioSession

from ... import (
    Codec,
    ConfigurationError,
    InvalidMessage,
    Message,
    MessageTooLarge,
)
from ...toolkit import (
    DEFAULT_CODEC,
    MIB,
    clear_marks,
    is_unicode,
    keep_inherited,
    marked,
)
from ..aws import AwsHandler, MissingRegion
from ..headers import refuse_headers
from .client import KinesisClient
from .limits import MAX_KEY_BYTES, MAX_KEY_LENGTH, MAX_RECORDS, MAX_REQUEST_BYTES, MOST_STREAMS
from .stream import Stream

_NAME = r"[a-zA-Z0-9_.-]{1,128}"
_STREAM = re.compile(rf"(arn:aws[a-z-]*:kinesis:[a-z0-9-]+:\d{{12}}:stream/)?{_NAME}")
_STREAM_RULE = "use a stream's ARN, or its name of 1 to 128 letters, digits, '_', '.' and '-'"


class KinesisHandler(AwsHandler[KinesisClient]):
    """Sends batches to Amazon Kinesis Data Streams, with PutRecords.

    Args:
        stream: A stream's name or ARN. By default each channel names its stream.
        aggregate: Pack the messages for one shard into one record, in the format of the Kinesis
            Producer Library. Readers must unpack such records.
        codec: Encodes each payload.
        max_record_bytes: Raise this only for a stream whose own limit has been raised.
        session: An aiobotocore session to make clients from.
        **client_options: For botocore, such as `region_name` and `endpoint_url`.
    """

    messaging_system = "aws.kinesis"
    max_batch_messages = MAX_RECORDS
    max_batch_bytes = MAX_REQUEST_BYTES - MAX_RECORDS * MAX_KEY_BYTES  # Keys count too.

    def __init__(
        self,
        stream: str | None = None,
        *,
        aggregate: bool = False,
        codec: Codec = DEFAULT_CODEC,
        max_record_bytes: int = MIB,
        session: AioSession | None = None,
        **client_options: Any,
    ) -> None:
        if stream is not None and not (isinstance(stream, str) and _is_stream(stream)):
            raise ConfigurationError(f"stream={stream!r} is not valid; {_STREAM_RULE}")
        if not MIB <= max_record_bytes <= 10 * MIB:
            raise ConfigurationError(f"{max_record_bytes=} is not valid; use 1 to 10 MiB, in bytes")
        self.stream = stream
        self.codec = codec or DEFAULT_CODEC
        self.max_message_bytes = max_record_bytes
        super().__init__(KinesisClient, stream or "", session, client_options)
        self._streams: dict[str, Stream] = {}
        self._aggregate = aggregate
        if aggregate:
            # A batch fills at most one record, and a request stays legal with the longest keys.
            self.max_batch_messages, self.max_batch_bytes = 4000, 900 * 1024
        # Kinesis keeps no order within a request, but a key's messages can share an aggregate.
        self.partitions_by_key = True
        self.ordering = "kept" if aggregate else "one_per_key"

    def _after_fork(self) -> None:
        super()._after_fork()
        keep_inherited(self._streams)
        self._streams = {}

    def check(self, message: Message) -> None:
        if self.stream is None and not _is_stream(message.channel):
            raise InvalidMessage(f"channel {message.channel!r} names no stream; {_STREAM_RULE}")
        if message.headers:
            refuse_headers(message, "Kinesis", self.codec)
        key = message.key
        if key is not None and not (0 < len(key) <= MAX_KEY_LENGTH and is_unicode(key)):
            raise InvalidMessage(
                f"a partition key has 1 to {MAX_KEY_LENGTH} Unicode characters and no lone "
                f"surrogate, and this one has {len(key)}; hash it, or pass key=None"
            )
        if len(message.payload) + MAX_KEY_BYTES > self.max_message_bytes:
            size = len(message.payload) + len((key or message.id).encode())
            if size > self.max_message_bytes:
                raise MessageTooLarge(
                    f"the record has {size:,} bytes with its key and Kinesis takes at most "
                    f"{self.max_message_bytes:,}; split it, or compress it"
                )

    async def open(self) -> None:
        with suppress(MissingRegion):  # Each channel may be an ARN. A call says so if it is not.
            await super().open()

    async def aclose(self) -> None:
        self._streams.clear()
        await super().aclose()

    async def send_batch(self, messages: list[Message], channel: str) -> list[Message]:
        name = self.stream or channel
        stream = self._streams.pop(name, None)
        if stream is None:
            stream = Stream(name, self._client_for(name), self._aggregate)
        self._streams[name] = stream
        if len(self._streams) > MOST_STREAMS:
            del self._streams[next(iter(self._streams))]
        clear_marks(messages)
        await stream.send(messages)
        return marked(messages)

    def __repr__(self) -> str:
        return f"KinesisHandler({self.stream!r})"


@lru_cache(maxsize=1024)
def _is_stream(name: str) -> bool:
    return _STREAM.fullmatch(name) is not None
