"""The aiobotocore client: made when needed, with its own retries off and its errors translated."""

import inspect
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import anyio
from aiobotocore.config import AioConfig
from aiobotocore.session import AioSession
from botocore.exceptions import ClientError, NoCredentialsError
from botocore.session import Session

from ..._core.errors import BatchSenderError, ConfigurationError, DestinationError
from ..._core.handler import describe
from . import wire

_OPTIONS = sorted(
    set(inspect.signature(Session.create_client).parameters) - {"self", "service_name"}
)
_BAD_RECORD_CODES = {"ValidationException", "InvalidArgumentException", "413"}


class KinesisError(DestinationError):
    code = ""


class RequestRefused(BatchSenderError):
    """A record may be the cause, so the sender splits the batch to find it."""


class Client:
    def __init__(self, session: AioSession | None, options: dict[str, Any]) -> None:
        if unknown := sorted(options.keys() - _OPTIONS):
            raise ConfigurationError(f"{unknown[0]} is not a client option; use one of {_OPTIONS}")
        if not isinstance(session, AioSession | None):
            raise ConfigurationError("session must be an aiobotocore.session.AioSession")
        # The sender's max_concurrency limits the requests; the pool should not.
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
        except ClientError as error:
            raise _translate(error) from None
        except Exception as error:
            if isinstance(error, NoCredentialsError):
                await self.aclose()  # a client looks for credentials only when it is made
            raise DestinationError(f"Kinesis: {describe(error)}") from None

    async def _create(self) -> Any:
        async with self._lock:
            if self._client is None:
                self._session = self._session or AioSession()
                creating = self._session.create_client("kinesis", **self._options)
                self._client = await self._stack.enter_async_context(creating)
                wire.install(self._client)
            return self._client

    async def aclose(self) -> None:
        self._client = None
        await self._stack.pop_all().aclose()


def _translate(error: ClientError) -> Exception:
    details = error.response.get("Error", {})
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    code = details.get("Code") or str(status)
    if code in _BAD_RECORD_CODES or status == 413:
        # AWS's own text quotes the offending record.
        return RequestRefused(f"Kinesis refused the request with {code}; check the record limits")
    # Only the first line: after it, a signature error quotes the session token.
    text = str(details.get("Message", "")).partition("\n")[0]
    translated = KinesisError(f"Kinesis answered {error.operation_name} with {code}: {text}")
    translated.code = code
    return translated
