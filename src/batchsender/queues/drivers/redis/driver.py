"""Envelopes to the script's arguments, and its answers back to envelopes."""

import os
import time
from collections.abc import AsyncIterator
from typing import Any, Self

import msgspec

from ...._core.errors import ConfigurationError
from ...._core.message import printable
from ...delivery import HIGHEST_PRIORITY
from ...driver import Driver, Length, MarkChange, Refusal, State, Sweep
from ...envelope import ABANDONED, NEXT_ABANDONMENT, Envelope, pack, unpack
from ...unique import KEYS_PER_SWEEP
from .address import read_url
from .server import Server

BODY_IS_GONE = "its body is gone from the server, which evicted it or was told to delete it"

#: For the script, which looks up "" for any other last error.
_AFTER_A_DEATH = {**NEXT_ABANDONMENT, "": ABANDONED}

# In the order in which messages move, so that a search misses none that becomes ready meanwhile.
_KEYS_TO_SEARCH = {
    "pending": ("inbox", "delayed", "leased", "ready"),
    "in_progress": ("leased",),
    "failed": ("failed",),
}


class _Row(msgspec.Struct, array_like=True, gc=False):
    """What the script says of one message. Lua's lists cannot hold None, so False stands in.

    The body and the last error come apart from it, since they need not be valid UTF-8.
    """

    ticket: str
    size: int | bool
    attempts: int
    error_size: int | bool
    was_retried: bool
    due_at: float | None = None
    failed_at: float | None = None


_decode_rows = msgspec.msgpack.Decoder(list[_Row]).decode


class RedisDriver(Driver):
    has_groups = has_put_once = True
    glance_seconds = 0.07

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
        await self._server.run("put", channel, await self._rows_for(envelopes, failed=failed))
        return []

    async def _rows_for(self, envelopes: list[Envelope], *, failed: bool) -> list[tuple[Any, ...]]:
        """Raises if the server could lose them."""
        if not self._allows_eviction:
            await self._server.refuse_if_it_evicts()
        now = time.time()  # a delay goes as a span, since the server's clock may differ
        return [
            (
                pack(each).decode(),
                max(-HIGHEST_PRIORITY, min(each.priority, HIGHEST_PRIORITY)),
                each.due_at - now if each.due_at else 0,
                each.attempts,
                each.last_error,
                each.id if failed else None,
            )
            for each in envelopes
        ]

    async def lease(self, channel: str, count: int, seconds: float) -> list[Envelope]:
        token = f":{os.urandom(8).hex()}"
        arguments = (count, self.max_batch_bytes, seconds, token, _AFTER_A_DEATH)
        return _envelopes_of(await self._server.run("lease", channel, *arguments), token)

    async def glance(self, channels: list[str]) -> list[str]:
        due = []
        for start in range(0, len(channels), self.max_batch_messages):
            page = channels[start : start + self.max_batch_messages]
            due += _names_in(await self._server.run("glance", None, page))
        return due

    async def extend(
        self, channel: str, envelopes: list[Envelope], seconds: float
    ) -> list[Envelope]:
        receipts = [each.receipt for each in envelopes]
        return [
            envelopes[at] for at in await self._server.run("extend", channel, receipts, seconds)
        ]

    async def acknowledge(self, channel: str, envelopes: list[Envelope]) -> None:
        receipts = [each.receipt for each in envelopes]
        if lost := await self._server.run("acknowledge", channel, receipts):
            rows = [(receipts[at], envelopes[at].id) for at in lost]
            await self._server.run("acknowledge_late", channel, rows)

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

    async def put_once(
        self, channel: str, envelopes: list[Envelope], change: MarkChange | None
    ) -> list[str] | None:
        rows = await self._rows_for(envelopes, failed=False)
        entries = [(row, e.id, e.key, e.expires_at) for row, e in zip(rows, envelopes, strict=True)]
        ids = await self._server.run("put_once", channel, entries, time.time(), change)
        return None if ids is None else [each.decode() for each in ids]

    async def sweep_keys(self, cursor: str, age: float) -> Sweep:
        arguments = (cursor or "0", KEYS_PER_SWEEP, age)
        following, removed = await self._server.run("sweep_keys", None, *arguments)
        return Sweep("" if following == b"0" else following.decode(), removed)

    async def exists(self) -> bool:
        return bool(await self._server.run("exists", None))

    async def channels(self) -> list[str]:
        return _names_in(await self._server.run("channels", None))

    async def length(self, channel: str) -> Length:
        return Length(*await self._server.run("length", channel))

    async def waiting_since(self, channel: str) -> float | None:
        waited = await self._server.run("waited", channel)  # The server's clock may differ.
        return None if waited is None else time.time() - float(waited)

    async def peek(self, channel: str, state: State, start: int, stop: int) -> list[Envelope]:
        """In pages, because the server does nothing else while a script runs."""
        found: list[Envelope] = []
        room = self.max_batch_bytes
        while room > 0 and (count := min(stop - start - len(found), self.max_batch_messages)):
            answer = await self._server.run("peek", channel, state, start + len(found), count, room)
            if not (page := _envelopes_of(answer)):
                break
            found += page
            room -= len(answer[1])
        return found

    async def find(self, channel: str, state: State, id: str) -> Envelope | None:
        async for answer in self._search("find", channel, state, id):
            if answer:
                return _envelopes_of(answer)[0]
        return None

    async def delete(self, channel: str, state: State, id: str) -> int:
        return sum([count async for count in self._search("delete", channel, state, id)])

    async def _search(self, step: str, channel: str, state: State, id: str) -> AsyncIterator[Any]:
        """The step's answer for each page of each key that has messages in that state."""
        for key in _KEYS_TO_SEARCH[state]:
            cursor = None
            while cursor != b"0":
                arguments = (state, key, printable(id), (cursor or b"0").decode())
                cursor, answer = await self._server.run(step, channel, *arguments)
                yield answer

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

    async def migrate(self) -> None:
        await self._server.run("create", None)

    def drop_connections(self) -> None:
        self._server.drop_connections()

    async def aclose(self) -> None:
        await self._server.aclose()


def _names_in(answer: bytes) -> list[str]:
    """They come as one value, because the client spends microseconds on each."""
    return answer.decode(errors="replace").split("\0") if answer else []


def _envelopes_of(answer: list[bytes], token: str = "") -> list[Envelope]:
    rows, texts = answer
    envelopes, end = [], 0
    for row in _decode_rows(rows):
        start, middle, end = end, end + row.size, end + row.size + row.error_size
        envelope = unpack(texts[start:middle], f"redis-{row.ticket}")
        envelope.attempts, envelope.receipt = row.attempts, row.ticket + token
        last_error = texts[middle:end].decode(errors="replace")
        envelope.last_error = None if row.error_size is False else last_error
        if row.size is False:
            envelope.damage = BODY_IS_GONE
        if row.was_retried:
            envelope.due_at = envelope.expires_at = None
        if row.due_at:
            envelope.due_at = row.due_at
        if row.failed_at:
            envelope.failed_at = row.failed_at
        envelopes.append(envelope)
    return envelopes
