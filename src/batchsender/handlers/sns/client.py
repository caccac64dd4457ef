"""The client for SNS, and the form and the XML of PublishBatch."""

from base64 import b64encode
from typing import Any, NamedTuple
from urllib.parse import quote_from_bytes
from xml.etree import ElementTree

from ..aws import BatchClient, Operation, UnreadableReply
from ..aws.batching import quotes_a_record
from ..aws.errors import without_secrets
from .entries import Entry


class FifoFields(NamedTuple):
    """What an entry for a FIFO topic needs as well."""

    group: str
    deduplication_id: str


class Failure(NamedTuple):
    """Why SNS did not take one entry."""

    code: str
    explanation: str
    is_senders_fault: bool


def _stand_in(topic_arn: str) -> dict[str, Any]:
    return {"TopicArn": topic_arn, "PublishBatchRequestEntries": [{"Id": "0", "Message": "-"}]}


def _encode_request(topic_arn: str, entries: list[Entry], fifo: list[FifoFields]) -> bytes:
    """An entry's id is its index."""
    fields = {"Action": b"PublishBatch", "Version": b"2010-03-31", "TopicArn": topic_arn.encode()}
    for index, entry in enumerate(entries):
        member = f"PublishBatchRequestEntries.member.{index + 1}"
        fields[f"{member}.Id"] = b"%d" % index
        fields[f"{member}.Message"] = entry.text
        if fifo:
            fields[f"{member}.MessageGroupId"] = fifo[index].group.encode()
            fields[f"{member}.MessageDeduplicationId"] = fifo[index].deduplication_id.encode()
        for number, (name, (data_type, value)) in enumerate(entry.attributes.items(), 1):
            attribute = f"{member}.MessageAttributes.entry.{number}"
            fields[f"{attribute}.Name"] = name.encode()
            fields[f"{attribute}.Value.DataType"] = data_type.encode()
            if data_type == "Binary":
                fields[f"{attribute}.Value.BinaryValue"] = b64encode(value)
            else:
                fields[f"{attribute}.Value.StringValue"] = value
    return "&".join([f"{n}={quote_from_bytes(v, '')}" for n, v in fields.items()]).encode()


def _decode_reply(reply: bytes, count: int) -> dict[int, Failure]:
    try:
        result = ElementTree.fromstring(reply).find("{*}PublishBatchResult")
    except ElementTree.ParseError:
        result = None
    if result is None:
        raise UnreadableReply("it is not the XML of PublishBatch; check the endpoint")
    # An entry counts as published only if the reply says so.
    published = {each.text for each in result.iterfind("{*}Successful/{*}member/{*}Id")}
    failed = {
        each.findtext("{*}Id"): Failure(
            each.findtext("{*}Code", ""),
            without_secrets(each.findtext("{*}Message", "")),
            each.findtext("{*}SenderFault") == "true",
        )
        for each in result.iterfind("{*}Failed/{*}member")
    }
    unanswered = Failure("nothing", "its reply left this message out", is_senders_fault=False)
    return {
        index: failed.get(str(index), unanswered)
        for index in range(count)
        if str(index) not in published
    }


class SnsClient(BatchClient):
    """Owns the botocore client for a handler's topic."""

    service = "SNS"
    operation = Operation("PublishBatch", _stand_in, b"<Reply><PublishBatchResult/></Reply>")
    bad_record_codes = (
        "InvalidParameter",
        "InvalidParameterValue",
        "ParameterValueInvalid",
        "ValidationException",
    )
    too_large_codes = ("BatchRequestTooLong",)

    async def publish_batch(
        self, topic_arn: str, entries: list[Entry], fifo: list[FifoFields]
    ) -> dict[int, Failure]:
        """The failures, by each entry's index. `fifo` is empty for a standard topic."""
        bodies = [entry.text for entry in entries]
        texts = [each.group for each in fifo]
        for entry in entries:
            texts += [each.value.decode(errors="ignore") for each in entry.attributes.values()]
        request = _encode_request(topic_arn, entries, fifo)
        failures = await self._post(topic_arn, request, _decode_reply, bodies, texts)
        for index, failure in failures.items():
            if quotes_a_record(failure.explanation, bodies, texts):
                failures[index] = failure._replace(explanation="its words quote a message")
        return failures
