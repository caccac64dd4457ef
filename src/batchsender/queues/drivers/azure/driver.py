"""Azure's requests, limits and errors."""

import asyncio
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self
from xml.etree import ElementTree

from ...._core.errors import ConfigurationError, DestinationError, MessageTooLarge, needs_extra
from ...driver import Refusal, State
from ...envelope import ROOM_FOR_AN_ERROR, Envelope, pack
from ...errors import Unsupported
from ..cloud import FAILED, MARK, CloudDriver, MissingQueue, Outgoing, Received, due_since
from .account import SECRET, Account
from .transport import Transport

with needs_extra("azure"):
    import aiohttp
    from azure.core.exceptions import AzureError, DecodeError, HttpResponseError
    from azure.storage.queue import QueueMessage
    from azure.storage.queue.aio import QueueClient

    from ....handlers.sessions import UNREADABLE

FOREVER = -1  # as a time to live; Azure's own is 7 days, and then it drops the message
RENEWAL_SECONDS = 1.0  # at least, between two readings of the credentials

_NOT_XML = "the reply from Azure is unreadable: it is not the XML that was expected"


class _LeaseIsOver(DestinationError):
    pass


class _Listing(Exception):
    """Carries a page of queues past Azure's client, which is slow to make an object of each."""

    def __init__(self, body: bytes) -> None:
        self.body = body


class AzureDriver(CloudDriver):
    max_envelope_bytes = 64 * 1024
    name_pattern = re.compile(r"(?=.{3,44}\Z)[a-z0-9]+(-[a-z0-9]+)*")  # 63 with FAILED
    name_rule = "use 3 to 44 lower-case letters and digits, with single hyphens between them"
    per_request, per_receive = 1, 32
    longest_delay = longest_lease = 7 * 86400
    counts_in_progress = False
    polls_per_second = 8.0  # An empty lease takes about 2.5 ms of CPU, mostly in Azure's client.

    _transport: Transport
    _updates: set[asyncio.Task[bool]]

    def __init__(
        self, url: str, *, connection_string: str | None = None, credential: Any = None
    ) -> None:
        super().__init__()
        self._account = Account(url, connection_string, credential)
        self.secrets = self._account.secrets
        self._service = self._account.client()
        self._clients: dict[str, QueueClient] = {}
        self._renew_at = 0.0

    def for_a_loop(self) -> Self:
        driver = super().for_a_loop()
        driver._transport = Transport()
        driver._updates = set()
        driver._make_service()
        return driver

    def _make_service(self) -> None:
        self._service = self._account.client(transport=self._transport)
        self._clients = {}

    def _read_credentials_afresh(self) -> None:
        """A new client reads the variables again, and asks a `credential` for a new token."""
        if time.monotonic() >= self._renew_at:
            self._renew_at = time.monotonic() + RENEWAL_SECONDS
            with suppress(ConfigurationError):  # A variable is gone or bad, so the refusal stands.
                self._make_service()

    def size_of(self, data: bytes) -> int:
        """As it travels, in XML."""
        return len(data) + 4 * data.count(b"&") + 3 * (data.count(b"<") + data.count(b">"))

    def check(self, envelope: Envelope) -> None:
        size, most = self.size_of(pack(envelope)), self.max_envelope_bytes - ROOM_FOR_AN_ERROR
        if size > most:
            raise MessageTooLarge(
                f"the message has {size:,} bytes once its <, > and & are escaped, and an azure "
                f"queue takes {most:,}; split it, or compress it"
            )

    def drop_connections(self) -> None:
        self._transport.replace_session()

    async def aclose(self) -> None:
        for update in self._updates:
            update.cancel()
        await self._transport.close()

    @contextmanager
    def _queue(self, name: str) -> Iterator[QueueClient]:
        if name not in self._clients:
            self._clients[name] = self._service.get_queue_client(name)
        with self._translating_errors():
            yield self._clients[name]

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except AzureError as error:
            if getattr(error, "status_code", None) in (401, 403):
                self._read_credentials_afresh()
            raise _translated(error) from None

    # Queues.

    async def create_queue(self, name: str) -> None:
        with self._queue(name) as queue:
            try:
                await queue.create_queue()
            except HttpResponseError as error:
                if error.status_code != 204:  # it is there already
                    raise

    async def list_queues(self, prefix: str) -> list[str]:
        names: list[str] = []
        marker = None
        while True:
            page = await self._list(prefix, marker)
            names += [each.text or "" for each in page.iterfind("Queues/Queue/Name")]
            if not (marker := page.findtext("NextMarker")):
                return names

    async def _list(self, prefix: str, marker: str | None) -> ElementTree.Element:
        queues = self._service.list_queues(prefix, raw_response_hook=_intercept_listing)
        try:
            with self._translating_errors():
                await anext(queues.by_page(marker))
        except _Listing as listing:
            with suppress(ElementTree.ParseError):
                if (page := ElementTree.fromstring(listing.body)).tag == "EnumerationResults":
                    return page
        raise DestinationError(_NOT_XML)

    async def size_limit(self, name: str) -> int:
        await self.count_messages(name)  # to learn that it is there
        return self.max_envelope_bytes

    async def count_messages(self, name: str) -> tuple[int, None]:
        with self._queue(name) as queue:
            return (await queue.get_queue_properties()).approximate_message_count or 0, None

    # Messages.

    async def send(self, name: str, page: Sequence[Outgoing]) -> list[Refusal]:
        [each] = page
        with self._queue(name) as queue:
            await queue.send_message(each.text, visibility_timeout=each.delay, time_to_live=FOREVER)
        return []

    async def receive(self, name: str, count: int, seconds: int, is_first: bool) -> list[Received]:
        with self._queue(name) as queue:
            messages = queue.receive_messages(messages_per_page=count, visibility_timeout=seconds)
            async for page in messages.by_page():
                return [_received(each, seconds) async for each in page]
        return []

    async def hide(self, name: str, page: Sequence[Received]) -> list[Received]:
        # An update voids the receipt and answers with the next. So it outlives a caller that times
        # out, or the message could never be acknowledged.
        [each] = page
        update = asyncio.create_task(self._update(name, each))
        self._updates.add(update)
        update.add_done_callback(self._forget_update)
        await asyncio.wait([update])
        if update.cancelled():
            raise DestinationError("it was closed")
        return [each] if update.result() else []

    async def _update(self, name: str, message: Received) -> bool:
        with suppress(_LeaseIsOver), self._queue(name) as queue:
            answer = await queue.update_message(
                message.id, message.token, visibility_timeout=message.seconds
            )
            message.token = answer.pop_receipt or ""
            return True
        return False

    def _forget_update(self, update: asyncio.Task[bool]) -> None:
        self._updates.discard(update)
        if not update.cancelled():
            update.exception()  # Otherwise asyncio logs the error of one whose caller has left.

    async def delete_messages(self, name: str, page: Sequence[Received]) -> None:
        [each] = page
        with suppress(_LeaseIsOver), self._queue(name) as queue:
            await queue.delete_message(each.id, each.token)

    async def peek(self, channel: str, state: State, start: int, stop: int) -> list[Envelope]:
        if state == "in_progress":
            raise Unsupported("Azure hides messages in progress; peek at pending or failed ones")
        is_failed, found = state == "failed", []
        with suppress(MissingQueue), self._queue(FAILED * is_failed + channel) as queue:
            found = await queue.peek_messages(min(stop, self.per_receive))
        if len(found) == self.per_receive < stop:
            raise Unsupported("Azure shows only the first 32 messages; end the range at 32")
        return [_received(each, 0).opened(is_failed=is_failed) for each in found[start:]]

    async def find(self, channel: str, state: State, id: str) -> Envelope | None:
        shown = await self.peek(channel, state, 0, self.per_receive)
        for each in shown:
            if each.id == id:
                return each
        if state == "failed":
            return await self.find_failed(channel, id)
        if (await self.length(channel)).pending > len(shown):
            raise Unsupported(
                "Azure shows only the first 32 messages that are due, and it is not among them; "
                "it may be further back, delayed or in progress"
            )
        return None

    async def waiting_since(self, channel: str) -> float | None:
        first = await self.peek(channel, "pending", 0, 1)
        return due_since(first[0]) if first else None

    async def set_mark(self, name: str, value: str) -> None:
        with self._noticing_deletion(), self._queue(MARK + name) as queue:
            await self._make(MARK + name)
            await queue.set_queue_metadata({"mark": value})

    async def get_mark(self, name: str) -> str | None:
        with suppress(MissingQueue), self._queue(MARK + name) as queue:
            return ((await queue.get_queue_properties()).metadata or {}).get("mark")
        return None


def _intercept_listing(response: Any) -> None:
    if response.http_response.status_code == 200:
        raise _Listing(response.http_response.body())


def _received(message: QueueMessage, seconds: int) -> Received:
    return Received(
        id=message.id,
        text=message.content or "",
        receives=message.dequeue_count or 0,
        sent_at=message.inserted_on.timestamp() if message.inserted_on else time.time(),
        token=message.pop_receipt or "",
        seconds=seconds,
    )


def _translated(error: AzureError) -> Exception:
    if isinstance(error.inner_exception, aiohttp.ClientResponseError):
        return DestinationError(f"the reply from Azure is unreadable: {UNREADABLE}")
    if isinstance(error, DecodeError):
        return DestinationError(_NOT_XML)
    # Later lines may quote a signature. A SAS token that was read afresh is not among `secrets`.
    first_line = SECRET.sub("***", str(error.message).partition("\n")[0])
    if not (code := getattr(error, "error_code", None)):
        return DestinationError(f"{type(error).__name__}: {first_line}")
    code = getattr(code, "value", code)
    kind = {
        "QueueNotFound": MissingQueue,
        "MessageNotFound": _LeaseIsOver,
        "PopReceiptMismatch": _LeaseIsOver,
    }.get(code, DestinationError)
    return kind(f"Azure answered with {code}: {first_line}")
