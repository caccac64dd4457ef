"""The commands on failed messages. To receive those is harmless, since it counts as no attempt."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from math import ceil

import anyio

from ...connection import CALL_SECONDS
from ...driver import State
from ...envelope import Envelope
from ...errors import Unsupported
from . import search
from .base import FAILED, CloudBase, MissingQueue

HOLD_SECONDS = ceil(CALL_SECONDS)  # so that no call meets a failed message twice


class CloudDriver(CloudBase):
    """The base class for a service like SQS, which can send, receive, hide and delete a text.

    It implements attempts, long delays and failed messages. A subclass sets the service's limits,
    and implements the requests from `create_queue` to `delete_messages`, and also `peek`,
    `set_mark` and `get_mark`.

    Each request but `create_queue` and `list_queues` raises `MissingQueue` if its queue is missing.
    A `page` has from one to `per_request` messages.
    """

    async def _check_searchable(self, name: str) -> None:
        """Raise Unsupported if it would harm that queue's messages to receive and put them back."""

    async def retry(self, channel: str, ids: list[str] | None, limit: int) -> list[str]:
        if ids is None:
            return await self._revive(channel, await self._take_any_failed(channel, limit))
        missing, retried = set(ids), list[str]()
        async with self._searching(channel) as failed:
            while missing and len(retried) < limit and (page := await failed.next_page()):
                chosen = [each for each in page if each.id in missing][: limit - len(retried)]
                retried += await self._revive(channel, chosen)
                failed.forget(chosen)
                missing.difference_update(retried)
        if failed.is_cut_short:
            raise _too_many(channel, f"{len(retried)} were found and retried; retry without ids")
        return retried

    async def _revive(self, channel: str, envelopes: list[Envelope]) -> list[str]:
        for each in envelopes:
            each.attempts, each.due_at, each.expires_at = 0, None, None
        if envelopes:
            await self._move(channel, envelopes, FAILED + channel, channel)
        return [each.id for each in envelopes]

    async def purge_failed(self, channel: str, limit: int) -> int:
        # The services' own purges give no count, and also take what fails while they run.
        doomed = await self._take_any_failed(channel, limit)
        await self._delete_all(FAILED + channel, doomed)
        return len(doomed)

    async def delete(self, channel: str, state: State, id: str) -> int:
        if state != "failed":
            raise Unsupported(
                "this service can delete only a message that it has given out, and a search would "
                "use up the attempts of the other pending ones; delete it once it has failed"
            )
        deleted = 0
        async with self._searching(channel) as failed:
            while page := await failed.next_page():
                copies = [each for each in page if each.id == id]
                await self._delete_all(FAILED + channel, copies)
                failed.forget(copies)
                deleted += len(copies)
        if failed.is_cut_short and not deleted:
            raise _too_many(channel, "retry or purge some first")
        return deleted

    async def find_failed(self, channel: str, id: str) -> Envelope | None:
        """A `find` that receives failed messages, and then puts them back."""
        async with self._searching(channel) as failed:
            while page := await failed.next_page():
                for each in page:
                    if each.id == id:
                        return each
        if failed.is_cut_short:
            raise _too_many(channel, "retry or purge some first")
        return None

    async def peek_failed(self, channel: str, start: int, stop: int) -> list[Envelope]:
        """A `peek` that receives failed messages, and then puts them back.

        The service gives them in any order, so a slice is repeatable only if all were read.
        """
        found: list[Envelope] = []
        room = self.max_batch_bytes
        async with self._searching(channel) as failed:
            while room > 0 and (page := await failed.next_page()):
                found += page
                room -= sum(len(each.receipt.text) for each in page)
        is_complete = room > 0 and not failed.is_cut_short
        if (start and not is_complete) or (failed.is_cut_short and stop > len(found)):
            raise _too_many(channel, f"peek at a sample, from 0 to at most {len(found):,}")
        return sorted(found, key=lambda each: (each.receipt.sent_at, each.receipt.id))[start:stop]

    @asynccontextmanager
    async def _searching(self, channel: str) -> AsyncIterator[search.Search]:
        await self._check_searchable(FAILED + channel)
        failed = search.Search(
            take=partial(self._take_failed, channel, self.per_receive),
            show=partial(self._hide_all, FAILED + channel, seconds=0),
            expected=await self._count_failed(channel),
        )
        try:
            yield failed
        finally:
            await failed.put_back()

    async def _take_any_failed(self, channel: str, count: int) -> list[Envelope]:
        """Wait for those that a search is about to put back."""
        give_up_at = anyio.current_time() + search.PATIENCE_SECONDS
        while not (taken := await self._take_failed(channel, count)):
            if anyio.current_time() >= give_up_at or not await self._count_failed(channel):
                break
            await search.pause()
        return taken

    async def _take_failed(self, channel: str, count: int) -> list[Envelope]:
        try:
            return await self._take(FAILED + channel, count, HOLD_SECONDS)
        except MissingQueue:
            return []


def _too_many(channel: str, remedy: str) -> Unsupported:
    return Unsupported(
        f"this service has no index, and {channel!r} has too many failed messages to go through; "
        f"{remedy}"
    )
