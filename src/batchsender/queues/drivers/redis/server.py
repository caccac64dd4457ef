"""One event loop's connections to the server, and the meaning of its refusals."""

import time
from contextlib import suppress
from importlib.resources import files
from typing import Any

import msgspec

from ...._core.errors import ConfigurationError, DestinationError, needs_extra
from .connections import PlainConnection, TlsConnection

with needs_extra("redis"):
    from redis.asyncio import BlockingConnectionPool, Redis
    from redis.asyncio.retry import Retry
    from redis.backoff import NoBackoff
    from redis.exceptions import NoPermissionError, OutOfMemoryError, ReadOnlyError, ResponseError

MOST_CONNECTIONS = 16
POLICY_SECONDS = 10.0  # between looks at the eviction policy
REPLACE_SECONDS = 1.0  # at least, between two replacements of the connections

_SCRIPT = files(__package__).joinpath("steps.lua").read_bytes()
# One hash tag for all, so that a sharding proxy lets a script use them together.
_NAMESPACE = "{batchsender}"
_SHARED_KEYS = ("meta", "channels")
_CHANNEL_KEYS = (
    *("inbox", "ready", "delayed", "leased", "failed", "failed-ids"),
    *("messages", "attempts", "errors", "retried"),
)
_MISFIT = "MISFIT "  # how the script begins an error about data that it cannot use


class Server:
    def __init__(self, arguments: dict[str, Any], *, uses_tls: bool) -> None:
        self._pool = BlockingConnectionPool(
            connection_class=TlsConnection if uses_tls else PlainConnection,
            max_connections=MOST_CONNECTIONS,
            timeout=None,  # `Queue` bounds each call as a whole
            socket_timeout=None,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
            **arguments,
        )
        self._client = Redis(connection_pool=self._pool)
        self._script = self._client.register_script(_SCRIPT)  # loaded again if the server forgets
        self._is_safe_until = 0.0
        self._replace_at = 0.0

    async def run(self, step: str, channel: str | None, *arguments: object) -> Any:
        """The arguments go as one value, because the client spends microseconds on each."""
        keys = [] if channel is None else [f"{name}:{channel}" for name in _CHANNEL_KEYS]
        return await self._run(keys, step, channel or "", msgspec.msgpack.encode(arguments))

    async def run_on_group(self, step: str, group: str, *arguments: int | bytes) -> Any:
        """The arguments go one by one, because the server's MessagePack has no bytes."""
        return await self._run([f"group:{group}"], step, group, *arguments)

    async def _run(self, keys: list[str], *arguments: str | int | bytes) -> Any:
        try:
            return await self._script(
                [f"{_NAMESPACE}:{key}" for key in (*_SHARED_KEYS, *keys)], arguments
            )
        except OutOfMemoryError:
            raise DestinationError(
                "the server is out of memory; let workers drain it, purge failed messages, "
                "or raise its maxmemory"
            ) from None
        except ResponseError as error:
            if str(error).startswith(_MISFIT):
                raise ConfigurationError(str(error).removeprefix(_MISFIT)) from None
            await self._replace_connections()
            if not isinstance(error, ReadOnlyError):
                raise
            raise DestinationError("the server is a read-only replica; use its primary") from None

    async def _replace_connections(self) -> None:
        """After a failover, only a new connection reaches the new primary."""
        if time.monotonic() >= self._replace_at:
            self._replace_at = time.monotonic() + REPLACE_SECONDS
            await self._pool.disconnect(inuse_connections=False)

    async def refuse_if_it_evicts(self) -> None:
        """The volatile-* policies are safe, since no key of ours has a time to live."""
        if time.monotonic() < self._is_safe_until:
            return
        with suppress(NoPermissionError):
            memory = await self._client.info("memory")
            policy = memory.get("maxmemory_policy", "")
            if policy.startswith("allkeys") and memory.get("maxmemory") != 0:
                raise DestinationError(
                    f"the server's maxmemory-policy is {policy}, so it deletes messages when it is "
                    "full; set it to noeviction, or accept that with ?allow_eviction=true"
                )
        self._is_safe_until = time.monotonic() + POLICY_SECONDS

    async def aclose(self) -> None:
        await self._pool.aclose()
