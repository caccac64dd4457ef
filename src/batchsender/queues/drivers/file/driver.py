"""The URL, and the threads that keep the disk off the event loop."""

import os
import time
from collections.abc import Callable
from itertools import islice
from typing import Self, TypeVar, get_args
from urllib.parse import unquote

import anyio.to_thread

from ...._core.errors import ConfigurationError, InvalidMessage
from ...driver import Driver, Length, Refusal, State
from ...envelope import Envelope
from ..options import numbers_from
from .channel import ChannelFolder, read
from .names import LONGEST_NAME, escape
from .root import Root

T = TypeVar("T")

SWEEP_SECONDS = 0.1  # between looks for dropped files


class FileDriver(Driver):
    max_batch_messages = 250  # each is synced to the disk
    runs_on_trio = True

    def __init__(self, url: str, *, quiet_seconds: float = 2) -> None:
        address, _, query = url.partition("://")[2].partition("?")
        host, slash, path = address.partition("/")
        path = unquote(slash + path, errors="surrogateescape")
        if host not in ("", "localhost", ".", "~") or not path or "\0" in path:
            raise ConfigurationError(
                "the URL names no folder on this machine; "
                "write file:///absolute/folder or file://./relative/folder"
            )
        folder = os.path.expanduser(host.removeprefix("localhost") + path)
        self._root = Root(os.path.abspath(folder))
        given, ranges = {"quiet_seconds": quiet_seconds}, {"quiet_seconds": (0, 86400)}
        self._quiet_seconds = numbers_from(query, given, ranges)["quiet_seconds"]

    def for_a_loop(self) -> Self:
        driver = super().for_a_loop()
        driver._threads, driver._sweep_at = anyio.CapacityLimiter(8), {}
        return driver

    _threads: anyio.CapacityLimiter
    _sweep_at: dict[str, float]

    def check_channel(self, channel: str) -> None:
        if len(escape(channel)) > LONGEST_NAME:
            raise InvalidMessage(
                f"channel {channel!r} is too long for a folder's name, which has {LONGEST_NAME} "
                "bytes and takes three for each but a-z, 0-9, '.', '_' and '-'; shorten it"
            )

    async def _run(self, check: Callable[[], object], work: Callable[[], T]) -> T:
        def check_and_work() -> T:
            check()
            return work()

        return await anyio.to_thread.run_sync(check_and_work, limiter=self._threads)

    async def _change(self, channel: str, work: Callable[[ChannelFolder], T]) -> T:
        return await self._run(self._root.prepare, lambda: work(ChannelFolder(self._root, channel)))

    async def _look(self, channel: str, work: Callable[[ChannelFolder], T]) -> T:
        """A mistyped name should not leave a folder behind."""
        return await self._run(self._root.check, lambda: work(ChannelFolder(self._root, channel)))

    async def put(self, channel: str, envelopes: list[Envelope], *, failed: bool) -> list[Refusal]:
        await self._change(channel, lambda folder: folder.put(envelopes, failed=failed))
        return []

    async def lease(self, channel: str, count: int, seconds: float) -> list[Envelope]:
        def lease(folder: ChannelFolder) -> list[Envelope]:
            if not self._sweep_at:
                self._root.remove_orphans()
            if time.monotonic() >= self._sweep_at.get(channel, 0):
                folder.take_in_dropped(self._quiet_seconds)
                self._sweep_at[channel] = time.monotonic() + SWEEP_SECONDS
            return folder.lease(count, seconds, self.max_batch_bytes)

        return await self._change(channel, lease)

    async def extend(self, channel: str, envelopes: list[Envelope], seconds: float) -> None:
        await self._change(channel, lambda folder: folder.extend(envelopes, seconds))

    async def acknowledge(self, channel: str, envelopes: list[Envelope]) -> None:
        await self._change(channel, lambda folder: folder.acknowledge(envelopes))

    async def release(self, channel: str, envelopes: list[Envelope], delay: float) -> None:
        await self._change(channel, lambda folder: folder.give_back(envelopes, delay, failed=False))

    async def set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        await self._change(channel, lambda folder: folder.give_back(envelopes, failed=True))

    async def channels(self) -> list[str]:
        return await self._run(self._root.check, self._root.channels)

    async def length(self, channel: str) -> Length:
        def count(folder: ChannelFolder) -> Length:
            return Length(*(sum(1 for _ in folder.find(state)) for state in get_args(State)))

        return await self._look(channel, count)

    async def peek(self, channel: str, state: State, start: int, stop: int) -> list[Envelope]:
        def peek(folder: ChannelFolder) -> list[Envelope]:
            found = (read(*each) for each in islice(folder.find(state), start, stop))
            return [each for each in found if each is not None]

        return await self._look(channel, peek)

    async def retry(self, channel: str, ids: list[str] | None, limit: int) -> list[str]:
        if not await self.peek(channel, "failed", 0, 1):
            return []
        return await self._change(channel, lambda folder: folder.retry(ids, limit))

    async def purge_failed(self, channel: str, limit: int) -> int:
        return await self._change(channel, lambda folder: folder.purge_failed(limit))

    async def set_mark(self, name: str, value: str) -> None:
        await self._run(self._root.prepare, lambda: self._root.set_mark(name, value))

    async def get_mark(self, name: str) -> str | None:
        return await self._run(self._root.check, lambda: self._root.get_mark(name))
