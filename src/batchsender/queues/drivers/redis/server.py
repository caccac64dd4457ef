"""One event loop's connections to the server, and the meaning of its refusals."""

import time
from contextlib import suppress
from hashlib import sha1
from importlib.resources import files
from typing import Any

import msgspec

from ...._core.errors import ConfigurationError, DestinationError, needs_extra
from .connections import PlainConnection, Pool, TlsConnection

with needs_extra("redis"):
    from redis.asyncio import Redis
    from redis.asyncio.retry import Retry
    from redis.backoff import NoBackoff
    from redis.exceptions import NoScriptError, OutOfMemoryError, ReadOnlyError, ResponseError

MOST_CONNECTIONS = 16
MOST_FOR_RENEWALS = 4  # besides those
POLICY_SECONDS = 10.0  # between looks at the eviction policy
REPLACE_SECONDS = 1.0  # at least, between two replacements of the connections

_PARTS = ("layout", "moving", "unique", "looking")
_SCRIPT = b"".join(files(__package__).joinpath(f"{part}.lua").read_bytes() for part in _PARTS)
_SCRIPT += b"return run_step()"
_SCRIPT_ID = sha1(_SCRIPT, usedforsecurity=False).hexdigest()
# One hash tag for all, so that a sharding proxy lets a script use them together.
_NAMESPACE = "{batchsender}"
_SHARED_KEYS = ("meta", "channels")
_CHANNEL_KEYS = (
    *("inbox", "ready", "delayed", "leased", "failed", "failed-ids"),
    *("messages", "attempts", "errors", "retried", "due"),
)
_MISFIT = "MISFIT"  # the script's error code for data that it cannot use


class Server:
    """Owns two pools, so that the renewal of a lease never waits behind other requests."""

    def __init__(self, arguments: dict[str, Any], *, uses_tls: bool) -> None:
        self._arguments = arguments
        self._connection_class = TlsConnection if uses_tls else PlainConnection
        self._is_safe_until = 0.0
        self._replace_at = 0.0
        self._make_clients()

    def _make_clients(self) -> None:
        self._pools = [
            Pool(
                connection_class=self._connection_class,
                max_connections=size,
                timeout=None,  # `Queue` bounds each call as a whole
                socket_timeout=None,
                retry=Retry(NoBackoff(), 0),
                protocol=2,
                **self._arguments,
            )
            for size in (MOST_CONNECTIONS, MOST_FOR_RENEWALS)
        ]
        self._client, self._renewer = (Redis(connection_pool=pool) for pool in self._pools)

    def drop_connections(self) -> None:
        for pool in self._pools:
            pool.retire()
        self._make_clients()

    async def run(self, step: str, channel: str | None, *arguments: object) -> Any:
        """The arguments go as one value, because the client spends microseconds on each."""
        keys = [] if channel is None else [f"{name}:{channel}" for name in _CHANNEL_KEYS]
        return await self._run(step, keys, channel or "", msgspec.msgpack.encode(arguments))

    async def run_on_group(self, step: str, group: str, *arguments: int | bytes) -> Any:
        """The arguments go one by one, because the server's MessagePack has no bytes."""
        return await self._run(step, [f"group:{group}"], group, *arguments)

    async def _run(self, step: str, keys: list[str], *arguments: str | int | bytes) -> Any:
        client = self._renewer if step == "extend" else self._client
        keys = [f"{_NAMESPACE}:{key}" for key in (*_SHARED_KEYS, *keys)]
        try:
            return await _run_script(client, len(keys), *keys, step, *arguments)
        except OutOfMemoryError:
            raise DestinationError(
                "the server is out of memory; let workers drain it, purge failed messages, "
                "or raise its maxmemory"
            ) from None
        except ResponseError as error:
            code, _, reason = str(error).partition(" ")  # An error reply begins with its code.
            if code == _MISFIT:
                raise ConfigurationError(reason) from None
            # After a failover, only a new connection reaches the new primary.
            if time.monotonic() >= self._replace_at:
                self._replace_at = time.monotonic() + REPLACE_SECONDS
                self.drop_connections()
            if not isinstance(error, ReadOnlyError):
                raise
            raise DestinationError("the server is a read-only replica; use its primary") from None

    async def refuse_if_it_evicts(self) -> None:
        """The volatile-* policies are safe, since no key of ours has a time to live."""
        if time.monotonic() < self._is_safe_until:
            return
        policy, limit = await self._eviction_settings()
        if policy.startswith("allkeys") and limit != "0":
            raise DestinationError(
                f"the server's maxmemory-policy is {policy}, so it deletes messages when it is "
                "full; set it to noeviction, or accept that with ?allow_eviction=true"
            )
        self._is_safe_until = time.monotonic() + POLICY_SECONDS

    async def _eviction_settings(self) -> tuple[str, str]:
        """The policy and the memory limit. A host may disable either command, or both."""
        with suppress(ResponseError):
            found = await self._client.info("memory")
            if "maxmemory_policy" in found:
                return found["maxmemory_policy"], str(found.get("maxmemory"))
        with suppress(ResponseError):
            config = await self._client.config_get("maxmemory*")
            return str(config.get("maxmemory-policy")), str(config.get("maxmemory"))
        return "unknown", "unknown"

    async def aclose(self) -> None:
        for pool in self._pools:
            await pool.aclose()


async def _run_script(client: Redis, *arguments: str | int | bytes) -> Any:
    """EVAL also stores the script. redis-py would use SCRIPT LOAD, which some hosts disable."""
    execute: Any = client.execute_command
    try:
        return await execute("EVALSHA", _SCRIPT_ID, *arguments)
    except NoScriptError:
        return await execute("EVAL", _SCRIPT, *arguments)
