"""An aiobotocore client: made when needed, with its own retries off and its errors translated."""

import inspect
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import msgspec
from aiobotocore.config import AioConfig
from aiobotocore.session import AioSession
from botocore.exceptions import ClientError, DataNotFoundError, NoCredentialsError
from botocore.loaders import JSONFileLoader
from botocore.session import Session

from .. import ConfigurationError, DestinationError
from ..toolkit import describe

_OPTIONS = sorted(
    set(inspect.signature(Session.create_client).parameters) - {"self", "service_name"}
)
#: A pause lets other tasks take several turns. A bare yield would give them only one.
_PAUSE_SECONDS = 0.001


class AwsError(DestinationError):
    """An error that the service answered with. It carries the error code and the HTTP status."""

    code = ""
    status: int | None = None


class AwsClient:
    """Owns one aiobotocore client, from its first use until `aclose`."""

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
        self._session = session
        self._client: Any = None
        self._stack = AsyncExitStack()
        self._lock = anyio.Lock()

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Any]:
        try:
            yield self._client or await self._create()
        except Exception as error:
            raise await self._handle_error(error) from None

    async def _handle_error(self, error: Exception) -> Exception:
        """Return the error to raise in its place."""
        if isinstance(error, NoCredentialsError):
            await self.aclose()  # A client looks for credentials only when it is made.
        return self._translate(error)

    async def _create(self) -> Any:
        async with self._lock:
            if self._client is None:
                self._session = self._session or _new_session()
                await _load_models(self._session, self.service.lower())
                creating = self._session.create_client(self.service.lower(), **self._options)
                self._client = await self._stack.enter_async_context(creating)
                self._prepare(self._client)
            return self._client

    def _prepare(self, client: Any) -> None:
        """Runs once for each new client."""

    def _translate(self, error: Exception) -> Exception:
        if not isinstance(error, ClientError):
            return DestinationError(f"{self.service}: {describe(error)}")
        details = error.response.get("Error", {})
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        code = details.get("Code") or str(status)
        # Keep only the first line. After it, a signature error quotes the session token.
        text = str(details.get("Message", "")).partition("\n")[0]
        answer = AwsError(f"{self.service} answered {error.operation_name} with {code}: {text}")
        answer.code, answer.status = code, status
        return answer

    async def aclose(self) -> None:
        self._client = None
        await self._stack.pop_all().aclose()


def _new_session() -> AioSession:
    session = AioSession()
    session.get_component("data_loader").file_loader = _FastFileLoader()
    return session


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
        with suppress(DataNotFoundError):  # `create_client` decides whether that is an error.
            step()
    await anyio.sleep(_PAUSE_SECONDS)
