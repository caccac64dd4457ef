"""An aiobotocore client: made when needed, with its own retries off and its errors translated.

botocore reads credentials and TLS files once for each client. So a client that is refused is
replaced, and its successor reads them afresh.
"""

# The private attributes that this module uses are aiobotocore's, never a message's.
# ruff: noqa: SLF001

import copy
import inspect
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import msgspec
from aiobotocore.config import AioConfig
from aiobotocore.httpsession import AIOHTTPSession
from aiobotocore.session import AioSession
from aiohttp import ClientResponseError, ClientSession
from botocore import exceptions
from botocore.loaders import JSONFileLoader
from botocore.session import Session

from .. import ConfigurationError, DestinationError
from ..toolkit import describe
from .sessions import UNREADABLE, adopt

#: A refused client serves until it is this old, since a new one costs CPU and may call STS. The
#: age doubles with each replacement, up to the second figure.
FIRST_RENEWAL_SECONDS = 1.0
LONGEST_RENEWAL_SECONDS = 8.0

_OPTIONS = sorted(
    set(inspect.signature(Session.create_client).parameters) - {"self", "service_name"}
)
#: A pause lets other tasks take several turns. A bare yield would give them only one.
_PAUSE_SECONDS = 0.001
#: How the codes begin with which AWS refuses credentials. Some come with the status 400.
_REFUSAL_CODES = (
    "AccessDenied",
    "ExpiredToken",
    "IncompleteSignature",
    "InvalidClientTokenId",
    "InvalidSecurity",
    "InvalidSignature",
    "SignatureDoesNotMatch",
    "UnrecognizedClient",
)
_REFUSALS = (
    exceptions.CredentialRetrievalError,
    exceptions.NoCredentialsError,
    exceptions.SSLError,
)
_HANG_UPS = (exceptions.ConnectionClosedError, exceptions.EndpointConnectionError)
#: The sources of credentials that a session reads only once, by botocore's names for them.
_READ_ONCE = {"env", "shared-credentials-file", "config-file", "custom-process", "boto-config"}


class AwsError(DestinationError):
    """An error that the service answered with. It has the code, the status and AWS's words."""

    code = ""
    status: int | None = None
    explanation = ""


class MissingRegion(DestinationError):
    """Neither the options nor the default chain name a region."""


class UnreadableReply(Exception):
    """A reply that claims success, and lacks what the service's own would have."""


@dataclass(eq=False, slots=True)
class ClientInUse:
    """Owns one aiobotocore client. A `with` block counts as a call, and notices a refusal."""

    client: Any
    keep_until: float
    calls: int = 0
    was_refused: bool = False

    def __enter__(self) -> Any:
        self.calls += 1
        return self.client

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.calls -= 1
        if error is not None and self._is_refusal(error):
            self.was_refused = True

    def _is_refusal(self, error: BaseException) -> bool:
        if isinstance(error, exceptions.ClientError):
            code, status = _code_and_status(error)
            return status in (401, 403) or code.startswith(_REFUSAL_CODES)
        if isinstance(error, _HANG_UPS):
            # In TLS 1.3 a server refuses a client's certificate by hanging up after the handshake.
            return bool(self.client.meta.config.client_cert)
        return isinstance(error, _REFUSALS)


class AwsClient:
    """Owns the current aiobotocore client, and those that it replaced until their calls end."""

    #: The service's name as AWS writes it, such as "Kinesis".
    service: str

    def __init__(self, session: AioSession | None, options: dict[str, Any]) -> None:
        if unknown := sorted(options.keys() - _OPTIONS):
            raise ConfigurationError(f"{unknown[0]} is not a client option; use one of {_OPTIONS}")
        if not isinstance(session, AioSession | None):
            raise ConfigurationError("session must be an aiobotocore.session.AioSession")
        # The caller's concurrency limits the requests; the pool should not.
        config = AioConfig(max_pool_connections=1000, parameter_validation=False).merge(
            options.get("config") or AioConfig()
        )
        no_retries = AioConfig(retries={"total_max_attempts": 1, "mode": "standard"})
        self._options = {**options, "config": config.merge(no_retries)}
        self._users_session = session
        self._loader: Any = None
        self._current: ClientInUse | None = None
        self._replaced: list[ClientInUse] = []
        self._renewal_seconds = FIRST_RENEWAL_SECONDS
        self._lock = anyio.Lock()

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Any]:
        try:
            with self._usable() or await self._renew() as client:
                yield client
        except Exception as error:
            raise self._translate(error) from None

    def _usable(self) -> ClientInUse | None:
        current = self._current
        if current and current.was_refused and anyio.current_time() >= current.keep_until:
            return None
        return current

    async def _renew(self) -> ClientInUse:
        async with self._lock:
            if usable := self._usable():  # Another call has just made it.
                return usable
            if self._current:
                # Closing it now would cut off the calls of streams that are not refused.
                self._replaced.append(self._current)
                self._current = None
                self._renewal_seconds = min(2 * self._renewal_seconds, LONGEST_RENEWAL_SECONDS)
            await self._close([each for each in self._replaced if not each.calls])
            session, service = self._fresh_session(), self.service.lower()
            await _load_models(session, service)
            client = await session.create_client(service, **self._options).__aenter__()
            _adopt_sessions_of(client)
            self._prepare(client)
            self._current = ClientInUse(client, anyio.current_time() + self._renewal_seconds)
            return self._current

    def _fresh_session(self) -> AioSession:
        """A session that has yet to read the credentials, unless they are the user's own."""
        if (session := self._users_session) is None:
            session = AioSession()
            self._loader = self._loader or session.get_component("data_loader")
            self._loader.file_loader = _FastFileLoader()
            session.register_component("data_loader", self._loader)  # It has the models cached.
        elif getattr(session._credentials, "method", None) in _READ_ONCE:
            session = copy.copy(session)
            session._credentials = None
        return session

    def _prepare(self, client: Any) -> None:
        """Runs once for each new client."""

    def _translate(self, error: Exception) -> Exception:
        """Return the error to raise in its place."""
        if isinstance(error, exceptions.ClientError):
            code, status = _code_and_status(error)
            text = _without_secrets(str(error.response.get("Error", {}).get("Message", "")))
            answer = AwsError(f"{self.service} answered {error.operation_name} with {code}: {text}")
            answer.code, answer.status, answer.explanation = code, status, text
            return answer
        if isinstance(error, UnreadableReply):
            return DestinationError(f"the reply from {self.service} is unreadable: {error}")
        if isinstance(error, exceptions.HTTPClientError) and isinstance(
            error.kwargs.get("error"), ClientResponseError
        ):  # Its text quotes the reply.
            return DestinationError(f"the reply from {self.service} is unreadable: {UNREADABLE}")
        kind = MissingRegion if isinstance(error, exceptions.NoRegionError) else DestinationError
        return kind(f"{self.service}: {describe(error)}")

    async def aclose(self) -> None:
        if self._current:
            self._replaced.append(self._current)
        self._current = None
        await self._close(list(self._replaced))

    async def _close(self, clients: list[ClientInUse]) -> None:
        for each in clients:
            if each in self._replaced:  # A renewal and `aclose` may run side by side.
                self._replaced.remove(each)
                await each.client.close()


def _code_and_status(error: exceptions.ClientError) -> tuple[str, int | None]:
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return error.response.get("Error", {}).get("Code") or str(status), status


def _without_secrets(text: str) -> str:
    """AWS's explanation, less the parts that quote a record or a credential."""
    # A validation error reads "Value '...' at 'field' failed to satisfy constraint: ...".
    before, quote, rest = text.partition("Value '")
    if quote:
        _, at, after = rest.rpartition("' at '")
        text = f"{before}the value at '{after}" if at else f"{before}a value is not valid"
    # After its first line, a signature error quotes the session token.
    return text.partition("\n")[0]


def _adopt_sessions_of(client: Any) -> None:
    """aiobotocore makes an aiohttp session for each proxy, at the first request through it."""
    http = client._endpoint.http_session
    if not isinstance(http, AIOHTTPSession):  # The user's config chose another HTTP library.
        return
    get_session = http._get_session
    adopted: dict[str | None, ClientSession] = {}

    async def get_adopted_session(proxy_url: str | None) -> ClientSession:
        if proxy_url not in adopted:
            adopted[proxy_url] = adopt(await get_session(proxy_url))
        return adopted[proxy_url]

    http._get_session = get_adopted_session


class _FastFileLoader(JSONFileLoader):  # type: ignore[misc]
    """Decodes botocore's list of endpoints, over 1 MB, in a third of the time. It owns nothing."""

    def load_file(self, file_path: str) -> Any:
        path = Path(f"{file_path}.json")
        if path.name == "endpoints.json" and path.is_file():
            return msgspec.json.decode(path.read_bytes())
        return super().load_file(file_path)


async def _load_models(session: AioSession, service: str) -> None:
    """Fill the session's caches in short steps. `create_client` would do it in one long stall.

    A thread would not help: decoding JSON holds the GIL, and each of the thousands of file checks
    would have to win the GIL back from a busy loop.
    """
    loader = session.get_component("data_loader")
    steps = [partial(loader.load_data_with_path, "endpoints")]
    for model in ("service-2", "endpoint-rule-set-1"):
        # The cache is keyed by how the arguments are passed, so these calls match botocore's own.
        steps.append(partial(loader.list_available_services, model))
        steps.append(partial(loader.load_service_model, service, model, api_version=None))
    for step in steps:
        await anyio.sleep(_PAUSE_SECONDS)
        # `create_client` decides whether a missing model is an error.
        with suppress(exceptions.DataNotFoundError):
            step()
    await anyio.sleep(_PAUSE_SECONDS)
