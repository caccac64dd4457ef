"""The handler's options, and what the answers of SNS mean for each message."""

import re
from functools import partial
from typing import Any

from aiobotocore.session import AioSession

from ... import Codec, ConfigurationError, Message
from ...toolkit import DEFAULT_CODEC, MIB, clear_marks, marked
from ..aws import AwsHandler
from ..aws.records import postpone_overflow, records_of
from ..headers import refuse_delivery_options
from .client import Failure, FifoFields, SnsClient
from .entries import check_group, entry_of, fifo_id

MAX_ENTRIES = 10
DEFAULT_MAX_BYTES = 256 * 1024

_TOPIC_ARN = re.compile(r"arn:aws[a-z-]*:sns:[a-z0-9-]+:\d{12}:[A-Za-z0-9_-]{1,256}(\.fifo)?")
_BAD_MESSAGE_CODES = ("InvalidParameter", "ParameterValueInvalid", "Validation")
#: SNS may call these the sender's fault, but they say nothing about the message.
_DESTINATION_TROUBLE = re.compile(r"throttl|kms|internal|unavailable|authoriz", re.IGNORECASE)


class SnsHandler(AwsHandler[SnsClient]):
    """Publishes batches to one Amazon SNS topic, with PublishBatch.

    Headers become message attributes. On a FIFO topic, a message's key is its group, and its id is
    its deduplication id.

    Args:
        topic_arn: The topic's ARN, which also gives the region.
        codec: Encodes each payload.
        max_message_bytes: Set this for a topic whose own `MaximumMessageSize` has been changed.
        session: An aiobotocore session to make clients from.
        **client_options: For botocore, such as `endpoint_url`.
    """

    messaging_system = "aws.sns"
    max_batch_messages = MAX_ENTRIES

    def __init__(
        self,
        topic_arn: str,
        *,
        codec: Codec = DEFAULT_CODEC,
        max_message_bytes: int = DEFAULT_MAX_BYTES,
        session: AioSession | None = None,
        **client_options: Any,
    ) -> None:
        if not (isinstance(topic_arn, str) and _TOPIC_ARN.fullmatch(topic_arn)):
            raise ConfigurationError(
                f"topic_arn={topic_arn!r} is not valid; use arn:aws:sns:REGION:ACCOUNT:TOPIC"
            )
        if not (isinstance(max_message_bytes, int) and 1024 <= max_message_bytes <= MIB):
            raise ConfigurationError(
                f"{max_message_bytes=} is not valid; use 1 KiB to 1 MiB, in bytes"
            )
        super().__init__(SnsClient, topic_arn, session, client_options)
        self.topic_arn = topic_arn
        self.codec = codec or DEFAULT_CODEC
        self.max_batch_bytes = self.max_message_bytes = max_message_bytes
        self._entry_of = partial(entry_of, max_bytes=max_message_bytes)
        self._is_fifo = topic_arn.endswith(".fifo")
        self.partitions_by_key = self._is_fifo
        # If a message passed a failed one of its group, resending both would not restore their
        # order, since SNS would drop the second as a duplicate.
        self.ordering = "one_per_key" if self._is_fifo else "resend_after_failure"

    def check(self, message: Message) -> None:
        if message.headers:
            refuse_delivery_options(message, "SNS")
        if self._is_fifo:
            check_group(message)
        self._entry_of(message)

    async def send_batch(self, messages: list[Message], channel: str) -> list[Message]:
        clear_marks(messages)
        entries = records_of(messages, self._entry_of)
        postpone_overflow(entries, [each.size for each in entries.values()], self.max_batch_bytes)
        if sent := list(entries):
            fifo = list(map(_fifo_fields, sent)) if self._is_fifo else []
            client = self._client_for(self.topic_arn)
            failures = await client.publish_batch(self.topic_arn, list(entries.values()), fifo)
            for index, failure in failures.items():
                _mark_failed(sent[index], failure)
        return marked(messages)

    def __repr__(self) -> str:
        return f"SnsHandler({self.topic_arn!r})"


def _fifo_fields(message: Message) -> FifoFields:
    return FifoFields(fifo_id(message.key or message.channel), fifo_id(message.id))


def _mark_failed(message: Message, failure: Failure) -> None:
    reason = f"SNS answered {failure.code}: {failure.explanation}"
    if _DESTINATION_TROUBLE.search(failure.code):
        message.defer(reason)
    elif failure.is_senders_fault and failure.code.startswith(_BAD_MESSAGE_CODES):
        message.reject(reason)
    else:
        message.fail(reason)
