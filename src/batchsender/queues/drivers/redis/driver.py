"""Envelopes to the script's arguments, and its answers back to envelopes."""

import os
import time
from typing import Self

import msgspec

from ...._core.errors import ConfigurationError
from ...._core.message import printable
from ...driver import Driver, Length, Refusal, State
from ...envelope import ABANDONED, Envelope, pack, unpack
from .address import read_url
from .server import Server

BODY_IS_GONE = "its body is gone from the server, which evicted it or was told to delete it"


class _Row(msgspec.Struct, array_like=True, gc=False):
    """What the script says of one message. Lua's lists cannot hold None, so False stands in."""

    ticket: str
    size: int | bool
    attempts: int
    last_error: str | bool
    was_retried: bool
    due_at: float | None = None


_decode_rows = msgspec.msgpack.Decoder(list[_Row]).decode


class RedisDriver(Driver):
    has_groups = True

    _server: Server

    def __init__(self, url: str, *, password: str | None = None) -> None:
        self._arguments, self._allows_eviction = read_url(url)
        self._uses_tls = url.lower().startswith("rediss:")
        if password is not None:
            if not isinstance(password, str) or self._arguments["password"]:
                raise ConfigurationError("give the password once, as text: in the URL or apart")
            self._arguments["password"], self.secrets = password, (password,)

    def for_a_loop(self) -> Self:
        driver = super().for_a_loop()
        driver._server = Server(self._arguments, uses_tls=self._uses_tls)
        return driver

    async def put(self, channel: str, envelopes: list[Envelope], *, failed: bool) -> list[Refusal]:
        if not self._allows_eviction:
            await self._server.refuse_if_it_evicts()
        now = time.time()  # a delay goes as a span, since the server's clock may differ
        rows = [
            (
                pack(each).decode(),
                each.priority,
                each.due_at - now if each.due_at else 0,
                each.attempts,
                each.last_error,
                each.id if failed else None,
            )
            for each in envelopes
        ]
        await self._server.run("put", channel, rows)
        return []

    async def lease(self, channel: str, count: int, seconds: float) -> list[Envelope]:
        token = f":{os.urandom(8).hex()}"
        arguments = (count, self.max_batch_bytes, seconds, token, ABANDONED)
        return _envelopes_of(await self._server.run("lease", channel, *arguments), token)

    async def extend(self, channel: str, envelopes: list[Envelope], seconds: float) -> None:
        await self._server.run("extend", channel, [each.receipt for each in envelopes], seconds)

    async def acknowledge(self, channel: str, envelopes: list[Envelope]) -> None:
        await self._server.run("acknowledge", channel, [each.receipt for each in envelopes])

    async def release(self, channel: str, envelopes: list[Envelope], delay: float) -> None:
        rows = [(each.receipt, each.attempts, each.last_error) for each in envelopes]
        await self._server.run("settle", channel, rows, delay)

    async def set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        rows = [(each.receipt, each.attempts, each.last_error, each.id) for each in envelopes]
        await self._server.run("settle", channel, rows, 0)

    async def join(self, group: str, member: int, size: int, result: bytes) -> list[bytes] | None:
        if (found := await self._server.run_on_group("join", group, member, size, result)) is None:
            return None
        results = dict(zip(map(int, found[::2]), found[1::2], strict=True))
        return [results[each] for each in sorted(results)]

    async def forget(self, group: str) -> None:
        await self._server.run_on_group("forget", group)

    async def channels(self) -> list[str]:
        return [name.decode(errors="replace") for name in await self._server.run("channels", None)]

    async def length(self, channel: str) -> Length:
        return Length(*await self._server.run("length", channel))

    async def peek(self, channel: str, state: State, start: int, stop: int) -> list[Envelope]:
        """In pages, because the server does nothing else while a script runs."""
        found: list[Envelope] = []
        while count := min(stop - start - len(found), self.max_batch_messages):
            arguments = (state, start + len(found), count, self.max_batch_bytes)
            if not (page := _envelopes_of(await self._server.run("peek", channel, *arguments))):
                break
            found += page
        return found

    async def retry(self, channel: str, ids: list[str] | None, limit: int) -> list[str]:
        wanted = None if ids is None else list(map(printable, ids))
        return [each.decode() for each in await self._server.run("retry", channel, limit, wanted)]

    async def purge_failed(self, channel: str, limit: int) -> int:
        return int(await self._server.run("purge_failed", channel, limit))

    async def set_mark(self, name: str, value: str) -> None:
        await self._server.run("set_mark", None, name, value)

    async def get_mark(self, name: str) -> str | None:
        mark = await self._server.run("get_mark", None, name)
        return None if mark is None else mark.decode()

    async def aclose(self) -> None:
        await self._server.aclose()


def _envelopes_of(answer: list[bytes], token: str = "") -> list[Envelope]:
    rows, bodies = answer
    envelopes, end = [], 0
    for row in _decode_rows(rows):
        start, end = end, end + row.size
        envelope = unpack(bodies[start:end], f"redis-{row.ticket}")
        envelope.attempts, envelope.receipt = row.attempts, row.ticket + token
        envelope.last_error = row.last_error if isinstance(row.last_error, str) else None
        if row.size is False:
            envelope.damage = BODY_IS_GONE
        if row.was_retried:
            envelope.due_at = envelope.expires_at = None
        if row.due_at:
            envelope.due_at = row.due_at
        envelopes.append(envelope)
    return envelopes
