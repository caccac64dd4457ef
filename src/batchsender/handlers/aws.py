"""An aiobotocore client: made when needed, with its own retries off and its errors translated."""

import inspect
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import anyio
from aiobotocore.config import AioConfig
from aiobotocore.session import AioSession
from botocore.exceptions import ClientError, NoCredentialsError
from botocore.session import Session

from .. import ConfigurationError, DestinationError
from ..toolkit import describe

_OPTIONS = sorted(
    set(inspect.signature(Session.create_client).parameters) - {"self", "service_name"}
)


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
                self._session = self._session or AioSession()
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
