"""`sqs://`: each channel is a standard queue of Amazon SQS."""

import re
import time
import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any, Self
from urllib.parse import parse_qsl

import anyio

from ..._core.errors import ConfigurationError, DestinationError, InvalidMessage, needs_extra
from ..._core.settings import MIB
from ..driver import Refusal, State
from ..envelope import Envelope
from ..errors import Unsupported
from .cloud import FAILED, MARK, CloudDriver, MissingQueue, Outgoing, Received, due_since

with needs_extra("sqs"):
    from aiobotocore.session import AioSession

    from ...handlers.aws import AwsClient, AwsError, MissingRegion, UnreadableReply

LONGEST_RETENTION = 14 * 86400
LONG_POLL_EVERY = 10  # looks at an empty channel
LEASE_MARGIN = 60  # SQS counts a lease's 12 hours from a moment that we only roughly know
SHORTEST_QUOTATION = 6  # characters that an error and a message share by more than chance
THROTTLE_PAUSES = (0.05, 0.15, 0.4)  # in seconds, before each repeat of a batch's throttled entries

_URL_OPTIONS = ("region_name", "endpoint_url")
_COUNTS = [f"ApproximateNumberOfMessages{kind}" for kind in ("", "Delayed", "NotVisible")]
# The ends of codes, which may begin with "AWS.SimpleQueueService.".
_MISSING = ("QueueDoesNotExist", "NonExistentQueue")
_LEASE_IS_OVER = ("ReceiptHandleIsInvalid", "MessageNotInflight", "InvalidParameterValue")
# SQS may call these the sender's fault, but they say nothing about the message.
_THROTTLED = re.compile(r"throttl|limitexceeded|overlimit|toomanyrequests|slowdown", re.IGNORECASE)
_KEY_TROUBLE = re.compile(r"\bkms", re.IGNORECASE)


class _Client(AwsClient):
    service = "SQS"

    def _prepare(self, client: Any) -> None:
        client.meta.events.register("before-parse.sqs", _refuse_what_is_not_json)

    def replace(self) -> None:
        """Have the next call make a new client, with new connections. Running calls go on."""
        if self._current:
            self._current.was_refused = True
            self._current.keep_until = -inf

    def _translate(self, error: Exception) -> Exception:
        error = super()._translate(error)
        if isinstance(error, MissingRegion):
            return ConfigurationError("SQS needs a region; use sqs://?region_name=eu-west-1")
        is_missing = isinstance(error, AwsError) and error.code.endswith(_MISSING)
        return MissingQueue(str(error)) if is_missing else error


def _refuse_what_is_not_json(response_dict: dict[str, Any], **_: object) -> None:
    """botocore would take a proxy's page for a reply in which nothing failed or was found."""
    if response_dict["status_code"] < 300 and response_dict["body"].lstrip()[:1] not in b"{":
        raise UnreadableReply("it is not JSON; check the endpoint")


class SqsDriver(CloudDriver):
    max_envelope_bytes = MIB
    name_pattern = re.compile(r"[A-Za-z0-9_-]{1,61}")  # 80 with FAILED
    name_rule = "use 1 to 61 letters, digits, '_' and '-'"
    per_request = per_receive = 10
    longest_delay = 900
    longest_lease = 12 * 3600
    counts_in_progress = True
    polls_per_second = 10.0  # An empty lease takes about 2 ms of CPU, nearly all in botocore.

    def __init__(self, url: str, *, session: AioSession | None = None, **options: Any) -> None:
        super().__init__()
        place, _, query = url.partition("://")[2].partition("?")
        in_url = dict(parse_qsl(query, keep_blank_values=True))
        if place.strip("/") or in_url.keys() - _URL_OPTIONS or not all(in_url.values()):
            raise ConfigurationError(
                "an SQS URL is sqs://, with at most ?region_name=...&endpoint_url=...; the channel "
                "names the queue, and credentials come from the environment or from options"
            )
        self._make_client = partial(_Client, session, {**in_url, **options})
        self._client = self._make_client()
        self._urls: dict[str, str] = {}
        self._looks_in_vain: Counter[str] = Counter()  # in a row
        self._long_polls = 0  # that are running
        self._waiting_since: dict[str, float] = {}
        self.secrets = tuple(
            options.get(name) or "" for name in ("aws_secret_access_key", "aws_session_token")
        )

    def for_a_loop(self) -> Self:
        driver = super().for_a_loop()
        driver._client, driver._urls, driver._looks_in_vain = self._make_client(), {}, Counter()
        driver._waiting_since = {}
        return driver

    def check_channel(self, channel: str) -> None:
        if channel.endswith(".fifo"):
            raise InvalidMessage(
                f"{channel!r} names a FIFO queue, whose order a retry would break; "
                "use a standard queue"
            )
        super().check_channel(channel)

    def drop_connections(self) -> None:
        self._client.replace()

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _ask(self, action: str, name: str, **parameters: Any) -> Any:
        async with self._client.use() as client:
            if name not in self._urls:
                self._urls[name] = (await client.get_queue_url(QueueName=name))["QueueUrl"]
            return await getattr(client, action)(QueueUrl=self._urls[name], **parameters)

    # Queues.

    async def create_queue(self, name: str) -> None:
        settings = {"MessageRetentionPeriod": LONGEST_RETENTION, "MaximumMessageSize": MIB}
        async with self._client.use() as client:
            answer = await client.create_queue(
                QueueName=name, Attributes={key: str(value) for key, value in settings.items()}
            )
        self._urls[name] = answer["QueueUrl"]  # which a look-up may not find yet

    async def list_queues(self, prefix: str) -> list[str]:
        async with self._client.use() as client:
            pages = client.get_paginator("list_queues").paginate(
                QueueNamePrefix=prefix, PaginationConfig={"PageSize": 1000}
            )
            urls = [url async for page in pages for url in page.get("QueueUrls", ())]
        return [url.rpartition("/")[2] for url in urls]

    async def _numbers(self, name: str, attributes: list[str]) -> list[int]:
        answer = await self._ask("get_queue_attributes", name, AttributeNames=attributes)
        return [int(answer["Attributes"][each]) for each in attributes]

    async def size_limit(self, name: str) -> int:
        return (await self._numbers(name, ["MaximumMessageSize"]))[0]

    async def count_messages(self, name: str) -> tuple[int, int]:
        ready, delayed, hidden = await self._numbers(name, _COUNTS)
        return ready + delayed, hidden

    async def _check_searchable(self, name: str) -> None:
        with suppress(MissingQueue):
            answer = await self._ask("get_queue_attributes", name, AttributeNames=["All"])
            if answer["Attributes"].get("RedrivePolicy"):
                raise Unsupported(
                    f"the queue {name} has a redrive policy, which would move messages away for "
                    "being looked at; remove the policy, or retry or purge without ids"
                )

    # Messages.

    async def _batch(self, action: str, name: str, entries: list[dict[str, Any]]) -> dict[int, Any]:
        """What SQS said of each entry that failed, by its position.

        Throttled entries are repeated here, since a move that stops halfway leaves a duplicate.
        """
        failures = await self._batch_once(action, name, dict(enumerate(entries)))
        for seconds in THROTTLE_PAUSES:
            again = {at: entries[at] for at, why in failures.items() if _is_throttled(why)}
            if not again:
                break
            await anyio.sleep(seconds)
            try:
                latest = await self._batch_once(action, name, again)
            except DestinationError:
                break  # The caller must still learn which entries succeeded.
            failures = {at: why for at, why in failures.items() if at not in again} | latest
        return failures

    async def _batch_once(
        self, action: str, name: str, entries: dict[int, dict[str, Any]]
    ) -> dict[int, Any]:
        numbered = [{"Id": str(position), **entry} for position, entry in entries.items()]
        answer = await self._ask(action, name, Entries=numbered)
        failures = answer.get("Failed", ())
        count = len(failures) + len(answer.get("Successful", ()))
        # Any other 200, such as a proxy's, must not pass for an answer with no failures.
        if count != len(entries) and not answer.keys() >= {"Successful", "Failed"}:
            raise DestinationError(
                f"the reply from SQS is unreadable: it has {count} results "
                f"for {len(entries)} entries"
            )
        return {int(failure["Id"]): failure for failure in failures}

    async def send(self, name: str, page: Sequence[Outgoing]) -> list[Refusal]:
        entries = [
            {"MessageBody": each.text, **each.extras}
            | ({"DelaySeconds": each.delay} if each.delay else {})  # or the queue's own
            for each in page
        ]
        return [
            Refusal(page[at].envelope, _reason_for(page[at].text, why), _is_final(why))
            for at, why in (await self._batch("send_message_batch", name, entries)).items()
        ]

    async def lease(self, channel: str, count: int, seconds: float) -> list[Envelope]:
        if leased := await super().lease(channel, count, seconds):
            self._waiting_since[channel] = min(map(due_since, leased))
        return leased

    async def waiting_since(self, channel: str) -> float | None:
        """Only CloudWatch knows. The oldest of the last lease stands in for the next message."""
        with suppress(MissingQueue):
            if await self._numbers(channel, ["ApproximateNumberOfMessages"]) != [0]:
                return self._waiting_since.setdefault(channel, time.time())
        self._waiting_since.pop(channel, None)
        return None

    async def receive(self, name: str, count: int, seconds: int, is_first: bool) -> list[Received]:
        # A short poll asks only some of the servers, and a long one holds a worker's slot for a
        # second. So it takes a long one to find that a queue is empty, and a few to watch it.
        # Channels take turns at them, or many idle ones would hold every slot.
        is_failed = name.startswith(FAILED)
        needs_long = is_first and self._looks_in_vain[name] % LONG_POLL_EVERY == 0
        is_long = needs_long and (is_failed or not self._long_polls)
        self._long_polls += is_long
        try:
            answer = await self._ask(
                "receive_message",
                name,
                MaxNumberOfMessages=count,
                VisibilityTimeout=seconds,
                WaitTimeSeconds=int(is_long),
                MessageSystemAttributeNames=["ApproximateReceiveCount", "SentTimestamp"],
                MessageAttributeNames=["All"],
            )
        finally:
            self._long_polls -= is_long
        if messages := answer.get("Messages", ()):
            del self._looks_in_vain[name]
        elif is_first and not is_failed:
            self._waiting_since.pop(name, None)
            if is_long or not needs_long:  # One that missed its turn keeps its claim.
                self._looks_in_vain[name] += 1
        return [_received(message, seconds) for message in messages]

    async def hide(self, name: str, page: Sequence[Received]) -> list[Received]:
        entries = []
        for each in page:
            left = self.longest_lease - LEASE_MARGIN - int(time.monotonic() - each.received_at)
            seconds = max(0, min(each.seconds, left))
            entries.append({"ReceiptHandle": each.token, "VisibilityTimeout": seconds})
        over = await self._settle("change_message_visibility_batch", name, entries)
        return [each for position, each in enumerate(page) if position not in over]

    async def delete_messages(self, name: str, page: Sequence[Received]) -> None:
        await self._settle("delete_message_batch", name, [{"ReceiptHandle": e.token} for e in page])

    async def _settle(self, action: str, name: str, entries: list[dict[str, Any]]) -> set[int]:
        """The positions of those whose lease is over."""
        failures = await self._batch(action, name, entries)
        for failure in failures.values():
            if not failure["Code"].endswith(_LEASE_IS_OVER):
                raise DestinationError(f"SQS failed a part of {action} with {failure['Code']}")
        return set(failures)

    async def peek(self, channel: str, state: State, start: int, stop: int) -> list[Envelope]:
        _check_visible(state)
        return await self.peek_failed(channel, start, stop)

    async def find(self, channel: str, state: State, id: str) -> Envelope | None:
        _check_visible(state)
        return await self.find_failed(channel, id)

    # A mark is kept, as a checksum, in a setting of an empty queue. A tag could hold it whole, but
    # AWS allows an account too few requests about tags for every worker to keep asking.

    async def set_mark(self, name: str, value: str) -> None:
        setting = {"MaximumMessageSize": str(1024 + zlib.crc32(value.encode()) % 1_000_000)}
        with self._noticing_deletion():
            await self._make(MARK + name)
            await self._ask("set_queue_attributes", MARK + name, Attributes=setting)

    async def get_mark(self, name: str) -> str | None:
        with suppress(MissingQueue):
            return str(await self.size_limit(MARK + name))
        return None


def _check_visible(state: State) -> None:
    if state != "failed":
        raise Unsupported(
            "SQS cannot show a message without receiving it, which hides it from workers and "
            "counts as an attempt; use length, or look at the failed ones"
        )


def _is_throttled(failure: dict[str, Any]) -> bool:
    return bool(_THROTTLED.search(failure["Code"]))


def _is_final(failure: dict[str, Any]) -> bool:
    is_passing = _is_throttled(failure) or _KEY_TROUBLE.search(failure["Code"])
    return failure["SenderFault"] and not is_passing


def _reason_for(text: str, failure: dict[str, Any]) -> str:
    """With SQS's own explanation, unless that has any stretch of the message in it."""
    reason, words = f"SQS refused it with {failure['Code']}", failure.get("Message", "")[:300]
    size = min(SHORTEST_QUOTATION, len(text))
    if not words or any(words[at : at + size] in text for at in range(len(words) - size + 1)):
        return reason
    return f"{reason}: {words}"


def _received(message: dict[str, Any], seconds: int) -> Received:
    result = Received(
        id=message["MessageId"],
        text=message["Body"],
        receives=int(message["Attributes"]["ApproximateReceiveCount"]),
        sent_at=int(message["Attributes"]["SentTimestamp"]) / 1000,
        token=message["ReceiptHandle"],
        seconds=seconds,
    )
    if attributes := message.get("MessageAttributes"):  # another program's
        result.extras = {"MessageAttributes": attributes}
        result.headers = {
            name: each.get("StringValue", each.get("BinaryValue"))
            for name, each in attributes.items()
        }
    return result
