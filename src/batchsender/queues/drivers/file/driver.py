"""The URL, and the threads that keep the disk off the event loop."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Self, TypeVar
from urllib.parse import unquote

import anyio.to_thread

from ...._core.errors import ConfigurationError, InvalidMessage
from ...driver import Driver, Length, Refusal, State
from ...envelope import Envelope
from ..options import numbers_from
from .changes import Watcher
from .channel import ChannelFolder
from .counting import Tally
from .listing import Listing
from .names import LONGEST_NAME, escape
from .root import Root

T = TypeVar("T")

SWEEP_SECONDS = 0.1  # between looks for dropped files


class FileDriver(Driver):
    max_batch_messages = 250  # each is synced to the disk
    runs_on_trio = True
    glance_seconds = 0.07

    def __init__(self, url: str, *, quiet_seconds: float = 2) -> None:
        if os.name != "posix":
            raise ConfigurationError("a file queue needs a POSIX system; use a sqlite:// queue")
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
        driver._threads = anyio.CapacityLimiter(8)
        driver._renewing_threads = anyio.CapacityLimiter(4)
        driver._glancing_thread = anyio.CapacityLimiter(1)
        driver._watcher = Watcher(self._root, self._quiet_seconds)
        driver._tallies = {}
        driver._sweep_at = {}
        return driver

    _threads: anyio.CapacityLimiter
    _renewing_threads: anyio.CapacityLimiter  # A renewal must not wait behind slow writes.
    _glancing_thread: anyio.CapacityLimiter
    _watcher: Watcher
    _tallies: dict[str, Tally]
    _sweep_at: dict[str, float]

    def check_channel(self, channel: str) -> None:
        if len(escape(channel)) > LONGEST_NAME:
            raise InvalidMessage(
                f"channel {channel!r} is too long for a folder's name, which has {LONGEST_NAME} "
                "bytes and takes three for each but a-z, 0-9, '.', '_' and '-'; shorten it"
            )

    async def _run(
        self,
        check: Callable[[], object],
        work: Callable[[], T],
        threads: anyio.CapacityLimiter | None = None,
        *,
        may_abandon: bool = False,
    ) -> T:
        """A cancelled call waits for its work to end, unless it may abandon that."""

        def check_and_work() -> T:
            check()
            return work()

        return await anyio.to_thread.run_sync(
            check_and_work, limiter=threads or self._threads, abandon_on_cancel=may_abandon
        )

    async def _change(self, channel: str, work: Callable[[ChannelFolder], T]) -> T:
        return await self._run(self._root.prepare, lambda: work(ChannelFolder(self._root, channel)))

    # With the next two, a mistyped name leaves no folder behind.

    async def _look_after(self, channel: str, work: Callable[[ChannelFolder], T]) -> T:
        folder = ChannelFolder(self._root, channel)
        return await self._run(self._root.allow_changes, lambda: work(folder))

    async def _look(self, channel: str, work: Callable[[Listing], T]) -> T:
        listing = Listing(self._root.channel_path(channel))
        return await self._run(self._root.check, lambda: work(listing), may_abandon=True)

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

    async def glance(self, channels: list[str]) -> list[str]:
        glance = partial(self._watcher.glance, channels)
        return await self._run(self._root.prepare, glance, self._glancing_thread)

    async def extend(
        self, channel: str, envelopes: list[Envelope], seconds: float
    ) -> list[Envelope]:
        extend = partial(ChannelFolder(self._root, channel).extend, envelopes, seconds)
        return await self._run(self._root.prepare, extend, self._renewing_threads, may_abandon=True)

    async def acknowledge(self, channel: str, envelopes: list[Envelope]) -> None:
        await self._change(channel, lambda folder: folder.acknowledge(envelopes))

    async def release(self, channel: str, envelopes: list[Envelope], delay: float) -> None:
        await self._change(channel, lambda folder: folder.give_back(envelopes, delay, failed=False))

    async def set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        await self._change(channel, lambda folder: folder.give_back(envelopes, failed=True))

    async def exists(self) -> bool:
        return await anyio.to_thread.run_sync(self._root.exists, limiter=self._threads)

    async def channels(self) -> list[str]:
        return await self._run(self._root.check, self._root.channels)

    async def length(self, channel: str) -> Length:
        return await self._look(
            channel, lambda listing: self._tallies.setdefault(channel, Tally(listing)).length()
        )

    async def waiting_since(self, channel: str) -> float | None:
        return await self._look(channel, lambda listing: listing.waiting_since(self._quiet_seconds))

    async def peek(self, channel: str, state: State, start: int, stop: int) -> list[Envelope]:
        room = self.max_batch_bytes
        return await self._look(channel, lambda listing: listing.peek(state, start, stop, room))

    async def find(self, channel: str, state: State, id: str) -> Envelope | None:
        found = await self._look(channel, lambda listing: next(listing.with_id(state, id), None))
        return None if found is None else found[1]

    async def delete(self, channel: str, state: State, id: str) -> int:
        return await self._look_after(channel, lambda folder: folder.delete(state, id))

    async def retry(self, channel: str, ids: list[str] | None, limit: int) -> list[str]:
        return await self._look_after(channel, lambda folder: folder.retry(ids, limit))

    async def purge_failed(self, channel: str, limit: int) -> int:
        return await self._look_after(channel, lambda folder: folder.purge_failed(limit))

    async def migrate(self) -> None:
        await anyio.to_thread.run_sync(self._root.prepare, limiter=self._threads)

    async def set_mark(self, name: str, value: str) -> None:
        await self._run(self._root.prepare, lambda: self._root.set_mark(name, value))

    async def get_mark(self, name: str) -> str | None:
        return await self._run(self._root.check, lambda: self._root.get_mark(name))
