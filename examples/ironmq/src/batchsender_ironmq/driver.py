"""IronMQ's limits and requests. `CloudDriver` builds attempts and failed messages on them."""

import asyncio
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Self
from urllib.parse import quote

import msgspec

from batchsender import ConfigurationError, DestinationError, MessageTooLarge
from batchsender.queues import Envelope, Refusal, State, Unsupported
from batchsender.queues.toolkit import (
    MARK,
    ROOM_FOR_AN_ERROR,
    CloudDriver,
    MissingQueue,
    Outgoing,
    Received,
    pack,
)

from .api import Api, Done, Message, Messages, OneQueue, Posted, Project, Queues, Refused, Touched

DAY = 86400
LONGEST_RETENTION = 30 * DAY
LARGEST_REQUEST = 64_000  # on the smallest plan
PAGE = 100


class IronDriver(CloudDriver):
    max_envelope_bytes = LARGEST_REQUEST - len('{"messages":[]}')
    per_request = PAGE
    per_receive = 32  # The contract lets a lease pass its limit in bytes by no larger a page.
    # IronMQ allows 7 days, but by then a queue with its default settings has dropped the message.
    longest_delay = DAY
    longest_lease = DAY
    counts_in_progress = False
    name_pattern = re.compile(r"[A-Za-z0-9_-]{1,200}")
    name_rule = "use 1 to 200 letters, digits, '_' and '-'"
    polls_per_second = 10.0  # Each request is billed.

    _api: Api

    def __init__(self, url: str, *, shortest_lease: int = 30) -> None:
        """A shorter lease is rounded up to `shortest_lease`. Only a stand-in allows under 30 s."""
        super().__init__()
        if type(shortest_lease) is not int or not 1 <= shortest_lease <= DAY:
            raise ConfigurationError(f"{shortest_lease=} is not valid; use 1 to {DAY} seconds")
        self._shortest_lease = shortest_lease
        self._project = Project.from_url(url)
        self.secrets = (self._project.token,)

    def for_a_loop(self) -> Self:
        driver = super().for_a_loop()
        driver._api = Api(self._project)
        return driver

    async def aclose(self) -> None:
        await self._api.aclose()

    # Sizes.

    def size_of(self, data: bytes) -> int:
        """IronMQ's limit is on the whole request, in which each envelope is a JSON string."""
        return len(msgspec.json.encode(data.decode())) + len('{"body":,"delay":86400},')

    def check(self, envelope: Envelope) -> None:
        size = self.size_of(pack(envelope))
        most = self.max_envelope_bytes - 2 * ROOM_FOR_AN_ERROR  # Escaping can double an error.
        if size > most:
            raise MessageTooLarge(
                f"the message has {size:,} bytes once it is escaped, and an ironmq queue takes "
                f"{most:,}; split it, or compress it"
            )

    # Queues.

    async def create_queue(self, name: str) -> None:
        await self._create_with(name, expiration=LONGEST_RETENTION)

    async def _create_with(self, name: str, expiration: int) -> None:
        settings = {"queue": {"message_expiration": expiration}}
        try:
            await self._api.request("PUT", f"/queues/{name}", OneQueue, settings)
        except Refused as error:
            if error.status != 409:  # That means that another process was first.
                raise

    async def list_queues(self, prefix: str) -> list[str]:
        names: list[str] = []
        query: dict[str, object] = {"prefix": prefix, "per_page": PAGE}
        while page := (await self._api.request("GET", "/queues", Queues, **query)).queues:
            names += [each.name for each in page]
            query["previous"] = names[-1]
        return names

    async def size_limit(self, name: str) -> int:
        await self.count_messages(name)  # This raises MissingQueue if it is not there.
        return self.max_envelope_bytes

    async def count_messages(self, name: str) -> tuple[int, None]:
        reply = await self._api.request("GET", f"/queues/{name}", OneQueue)
        return reply.queue.size, None

    # Messages.

    async def send(self, name: str, page: Sequence[Outgoing]) -> list[Refusal]:
        body = {"messages": [{"body": each.text, "delay": each.delay} for each in page]}
        reply = await self._api.request("POST", f"/queues/{name}/messages", Posted, body)
        if len(reply.ids) != len(page):
            raise DestinationError(f"IronMQ confirmed {len(reply.ids)} of {len(page)} messages")
        return []

    async def receive(self, name: str, count: int, seconds: int, is_first: bool) -> list[Received]:
        body = {"n": count, "timeout": max(seconds, self._shortest_lease)}
        reply = await self._api.request("POST", f"/queues/{name}/reservations", Messages, body)
        return [_received(each, seconds) for each in reply.messages]

    async def hide(self, name: str, page: Sequence[Received]) -> list[Received]:
        # A touch voids the reservation and answers with the next. So it is shielded from a caller
        # that times out, or the message could never be acknowledged.
        requests = [self._hide_one(name, each) for each in page]
        results = await asyncio.shield(asyncio.gather(*requests, return_exceptions=True))
        _raise_any_but_a_lost_lease(results)
        return [each for each, error in zip(page, results, strict=True) if error is None]

    async def _hide_one(self, name: str, message: Received) -> None:
        path = f"/queues/{name}/messages/{quote(message.id, safe='')}"
        body: dict[str, object] = {"reservation_id": message.token}
        if message.seconds == 0:
            await self._api.request("POST", f"{path}/release", Done, body)
        else:
            body["timeout"] = max(message.seconds, self._shortest_lease)
            reply = await self._api.request("POST", f"{path}/touch", Touched, body)
            message.token = reply.reservation_id

    async def delete_messages(self, name: str, page: Sequence[Received]) -> None:
        if not page:
            return  # A DELETE that names no message clears the whole queue.
        body = {"ids": [{"id": each.id, "reservation_id": each.token} for each in page]}
        try:
            await self._api.request("DELETE", f"/queues/{name}/messages", Done, body)
        except Refused as error:
            if not error.is_lease_over:
                raise
            if len(page) > 1:  # The reply does not say which lease is over, or what was deleted.
                requests = [self.delete_messages(name, [each]) for each in page]
                _raise_any_but_a_lost_lease(await asyncio.gather(*requests, return_exceptions=True))

    # Looking.

    async def peek(self, channel: str, state: State, start: int, stop: int) -> list[Envelope]:
        if state == "failed":
            return await self.peek_failed(channel, start, stop)
        if state == "in_progress":
            raise Unsupported("IronMQ hides messages in progress; peek at pending or failed ones")
        path, shown = f"/queues/{channel}/messages", []
        with suppress(MissingQueue):
            shown = (await self._api.request("GET", path, Messages, n=min(stop, PAGE))).messages
        if len(shown) == PAGE < stop:
            raise Unsupported(f"IronMQ shows only the first {PAGE} messages; end the range there")
        return [_received(each, 0).opened(is_failed=False) for each in shown[start:]]

    async def find(self, channel: str, state: State, id: str) -> Envelope | None:
        if state == "failed":
            return await self.find_failed(channel, id)
        shown = await self.peek(channel, state, 0, PAGE)
        found = next((each for each in shown if each.id == id), None)
        if found is None and (await self.length(channel)).pending > len(shown):
            raise Unsupported(
                f"it is not among the first {PAGE} messages that are due, and IronMQ shows no other"
            )
        return found

    # A message would expire, so a mark is kept as a checksum, in a setting of an empty queue.

    async def set_mark(self, name: str, value: str) -> None:
        checksum = DAY + zlib.crc32(value.encode()) % (LONGEST_RETENTION - DAY)
        settings = {"queue": {"message_expiration": checksum}}
        try:
            await self._api.request("PATCH", f"/queues/{MARK}{name}", OneQueue, settings)
        except MissingQueue:
            await self._create_with(MARK + name, expiration=checksum)

    async def get_mark(self, name: str) -> str | None:
        with suppress(MissingQueue):
            reply = await self._api.request("GET", f"/queues/{MARK}{name}", OneQueue)
            return str(reply.queue.message_expiration)
        return None


def _received(message: Message, seconds: int) -> Received:
    return Received(
        id=str(message.id),
        text=message.body,
        receives=message.reserved_count,
        sent_at=0,
        token=message.reservation_id,
        seconds=seconds,
    )


def _raise_any_but_a_lost_lease(results: Sequence[BaseException | None]) -> None:
    for error in results:
        if error is not None and not (isinstance(error, Refused) and error.is_lease_over):
            raise error
