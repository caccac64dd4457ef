"""`azure://`: each channel is a queue of an Azure storage account."""

import os
import re
import time
from base64 import b64decode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self
from urllib.parse import parse_qsl, unquote

from ..._core.errors import ConfigurationError, DestinationError, MessageTooLarge, needs_extra
from ..driver import Refusal, State
from ..envelope import ROOM_FOR_AN_ERROR, Envelope, pack
from ..errors import Unsupported
from .cloud import FAILED, MARK, CloudDriver, MissingQueue, Outgoing, Received

with needs_extra("azure"):
    import aiohttp
    from azure.core.exceptions import AzureError, DecodeError, HttpResponseError
    from azure.core.pipeline.transport import AioHttpTransport
    from azure.storage.queue import QueueMessage
    from azure.storage.queue.aio import QueueClient, QueueServiceClient

    from ...handlers.sessions import UNREADABLE, adopt, system_trust

VARIABLE = "AZURE_STORAGE_CONNECTION_STRING"
FOREVER = -1  # as a time to live; Azure's own is 7 days, and then it drops the message
CONNECT_SECONDS = 20
RENEWAL_SECONDS = 1.0  # at least, between two readings of the credentials

_URL = re.compile(r"(?::(?P<key>[^@?]+)@)?(?P<account>[a-z0-9]{3,24})/?(?:\?(?P<query>.*))?")
_SECRET = re.compile(r"(?:AccountKey=|\bsig=)([^;&]+)", re.IGNORECASE)
_URL_RULE = (
    f"use azure://:KEY@ACCOUNT, azure://ACCOUNT?SAS-TOKEN, or azure:// with {VARIABLE} set; "
    "see docs/drivers/azure.md"
)


class _LeaseIsOver(DestinationError):
    pass


class _Transport(AioHttpTransport):  # type: ignore[misc]
    """Owns one event loop's aiohttp session, which outlives any one set of credentials."""

    _is_adopted = False

    async def send(self, request: Any, **options: Any) -> Any:
        if not self._is_adopted:
            await self.open()
            adopt(self.session)
            self._is_adopted = True
        try:
            return await super().send(request, ssl=system_trust.context, **options)
        except AzureError as error:
            if isinstance(error.inner_exception, aiohttp.ClientConnectorCertificateError):
                await system_trust.reread()
            raise


class AzureDriver(CloudDriver):
    max_envelope_bytes = 64 * 1024
    name_pattern = re.compile(r"(?=.{3,44}\Z)[a-z0-9]+(-[a-z0-9]+)*")  # 63 with FAILED
    name_rule = "use 3 to 44 lower-case letters and digits, with single hyphens between them"
    per_request, per_receive = 1, 32
    longest_delay = longest_lease = 7 * 86400
    counts_in_progress = False

    def __init__(
        self, url: str, *, connection_string: str | None = None, credential: Any = None
    ) -> None:
        super().__init__()
        place = url.partition("://")[2]
        if not place.strip("/"):
            make = partial(_from_connection_string, connection_string, credential)
            self.secrets = tuple(_SECRET.findall(_or_the_variable(connection_string)))
        elif connection_string is None:
            make = _from_url(place, credential)
        else:
            raise ConfigurationError("the URL and connection_string both name an account; use one")
        self._make_service = partial(make, retry_total=0)
        try:
            self._service = self._make_service()
            b64decode(getattr(self._service.credential, "account_key", ""))
        except (ValueError, TypeError):
            raise ConfigurationError(
                f"the Azure account is missing, or it or its key is malformed; {_URL_RULE}"
            ) from None
        self._clients: dict[str, QueueClient] = {}
        self._renew_at = 0.0

    def for_a_loop(self) -> Self:
        driver = super().for_a_loop()
        transport = _Transport(connection_timeout=CONNECT_SECONDS)
        driver._make_service = partial(self._make_service, transport=transport)
        driver._service, driver._clients = driver._make_service(), {}
        return driver

    def _read_credentials_afresh(self) -> None:
        """A new client reads the variable again, and asks a `credential` for a new token."""
        if time.monotonic() >= self._renew_at:
            self._renew_at = time.monotonic() + RENEWAL_SECONDS
            with suppress(ValueError):  # The variable is gone or malformed, and the refusal stands.
                self._service, self._clients = self._make_service(), {}

    def _size_of(self, data: bytes) -> int:
        """As it travels, in XML."""
        return len(data) + 4 * data.count(b"&") + 3 * (data.count(b"<") + data.count(b">"))

    def check(self, envelope: Envelope) -> None:
        size, most = self._size_of(pack(envelope)), self.max_envelope_bytes - ROOM_FOR_AN_ERROR
        if size > most:
            raise MessageTooLarge(
                f"the message has {size:,} bytes once its <, > and & are escaped, and an azure "
                f"queue takes {most:,}; split it, or compress it"
            )

    async def aclose(self) -> None:
        await self._service.close()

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

    async def _create(self, name: str) -> None:
        with self._queue(name) as queue:
            try:
                await queue.create_queue()
            except HttpResponseError as error:
                if error.status_code != 204:  # it is there already
                    raise

    async def _names(self, prefix: str) -> list[str]:
        with self._translating_errors():
            return [queue.name async for queue in self._service.list_queues(prefix)]

    async def _size_limit(self, name: str) -> int:
        await self._count(name)  # to learn that it is there
        return self.max_envelope_bytes

    async def _count(self, name: str) -> tuple[int, None]:
        with self._queue(name) as queue:
            return (await queue.get_queue_properties()).approximate_message_count or 0, None

    # Messages.

    async def _send(self, name: str, page: Sequence[Outgoing]) -> list[Refusal]:
        [each] = page
        with self._queue(name) as queue:
            await queue.send_message(each.text, visibility_timeout=each.delay, time_to_live=FOREVER)
        return []

    async def _receive(self, name: str, count: int, seconds: int, is_first: bool) -> list[Received]:
        with self._queue(name) as queue:
            messages = queue.receive_messages(messages_per_page=count, visibility_timeout=seconds)
            async for page in messages.by_page():
                return [_received(each, seconds) async for each in page]
        return []

    async def _hide(self, name: str, page: Sequence[Received]) -> list[Received]:
        [each] = page
        with suppress(_LeaseIsOver), self._queue(name) as queue:
            answer = await queue.update_message(
                each.id, each.token, visibility_timeout=each.seconds
            )
            each.token = answer.pop_receipt or ""  # the old one is now void
            return [each]
        return []

    async def _delete(self, name: str, page: Sequence[Received]) -> None:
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

    async def set_mark(self, name: str, value: str) -> None:
        with self._noticing_deletion(), self._queue(MARK + name) as queue:
            await self._make(MARK + name)
            await queue.set_queue_metadata({"mark": value})

    async def get_mark(self, name: str) -> str | None:
        with suppress(MissingQueue), self._queue(MARK + name) as queue:
            return ((await queue.get_queue_properties()).metadata or {}).get("mark")
        return None


def _or_the_variable(connection_string: str | None) -> str:
    return (connection_string or os.environ.get(VARIABLE, "")).strip()


def _from_connection_string(
    connection_string: str | None, credential: Any, **options: Any
) -> QueueServiceClient:
    text = _or_the_variable(connection_string)
    return QueueServiceClient.from_connection_string(text, credential, **options)


def _from_url(place: str, credential: Any) -> partial[QueueServiceClient]:
    if not (parts := _URL.fullmatch(place)):
        raise ConfigurationError(f"the URL names no Azure account; {_URL_RULE}")
    account, query = parts["account"], (parts["query"] or "").split("&")
    options = dict(parse_qsl(parts["query"] or ""))
    token = "&".join(each for each in query if not each.startswith("endpoint_url="))
    if token and "sig" not in options:
        raise ConfigurationError("an Azure URL's query may hold only endpoint_url and a SAS token")
    key = parts["key"] and {"account_name": account, "account_key": unquote(parts["key"])}
    if sum(map(bool, (key, token, credential))) != 1:
        raise ConfigurationError(f"an Azure account needs one credential; {_URL_RULE}")
    endpoint = options.get("endpoint_url", f"https://{account}.queue.core.windows.net")
    return partial(QueueServiceClient, endpoint, key or token or credential)


def _received(message: QueueMessage, seconds: int) -> Received:
    text, token = message.content or "", message.pop_receipt or ""
    return Received(message.id, text, message.dequeue_count or 0, token, seconds)


def _translated(error: AzureError) -> Exception:
    if isinstance(error.inner_exception, aiohttp.ClientResponseError):
        return DestinationError(f"the reply from Azure is unreadable: {UNREADABLE}")
    if isinstance(error, DecodeError):
        return DestinationError("the reply from Azure is unreadable: it is not valid XML")
    # Later lines may quote a signature. A SAS token that was read afresh is not among `secrets`.
    first_line = _SECRET.sub("***", str(error.message).partition("\n")[0])
    if not (code := getattr(error, "error_code", None)):
        return DestinationError(f"{type(error).__name__}: {first_line}")
    code = getattr(code, "value", code)
    kind = {
        "QueueNotFound": MissingQueue,
        "MessageNotFound": _LeaseIsOver,
        "PopReceiptMismatch": _LeaseIsOver,
    }.get(code, DestinationError)
    return kind(f"Azure answered with {code}: {first_line}")
