"""Making, opening and closing a handler, in this loop, in another, and in a forked child."""

import gc
import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import anyio
import anyio.to_thread
import pytest

from ... import HandlerWrapper, RetryPolicy
from .base import Base
from .rig import Rig, numbered


class LifecycleTests(Base):
    async def test_it_does_not_connect_until_it_is_opened(self, rig: Rig, faults: Any) -> None:
        self.needs("connections")
        await rig.messages(["checked"], key="a")
        rig.handler.why_blocked()
        rig.handler.destination_name(rig.channel)
        await anyio.sleep(self.moment)
        assert faults.connections == 0

    async def test_open_and_aclose_may_be_repeated_in_other_tasks(self, rig: Rig) -> None:
        wrapper = HandlerWrapper(rig.handler)
        for step in (wrapper.aclose, wrapper.open, wrapper.open, wrapper.aclose, wrapper.aclose):
            with anyio.fail_after(self.patience):
                async with anyio.create_task_group() as task:
                    task.start_soon(step)
        await rig.deliver(["afterwards"])
        await rig.has_exactly(["afterwards"])

    async def test_aclose_leaves_no_connection_open(self, rig: Rig, faults: Any) -> None:
        self.needs("connections")
        await rig.deliver(numbered(2))
        assert faults.connections > 0, "the handler must connect through `faults`"
        with anyio.move_on_after(self.promptly):
            while faults.open_connections:
                await anyio.sleep(0.005)
        assert faults.open_connections == 0, "a connection is still open"

    async def test_once_closed_it_works_in_a_new_event_loop(
        self, rig: Rig, anyio_backend_name: str
    ) -> None:
        def deliver_in_a_new_loop(texts: list[str]) -> None:
            anyio.run(_deliver_singly, rig, texts, backend=anyio_backend_name)

        for loop in ("one", "two"):
            await anyio.to_thread.run_sync(deliver_in_a_new_loop, numbered(3, loop))
        await rig.has_exactly(numbered(3, "one") + numbered(3, "two"))

    @pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
    @pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
    async def test_a_forked_child_neither_uses_nor_closes_the_parents_connection(
        self, rig: Rig, faults: Any, anyio_backend_name: str
    ) -> None:
        self.needs("processes")

        def in_the_child() -> None:
            anyio.run(rig.deliver, ["child"], backend=anyio_backend_name)
            gc.collect()  # A finalizer may close what the child inherited.

        def fork_and_wait() -> int | None:
            child = multiprocessing.get_context("fork").Process(target=in_the_child)
            child.start()
            child.join(self.patience + self.promptly)
            child.kill()
            child.join()
            return child.exitcode

        def connections() -> int:
            return 0 if "connections" in self.lacks else int(faults.connections)

        with _collecting_only_new_objects():
            async with rig.connected():
                at_first = connections()
                with rig.on_time("the second call"):
                    assert await rig.call(await rig.messages(["second"])) == []
                before_the_child = connections()
                exit_code = await anyio.to_thread.run_sync(fork_and_wait)
                assert exit_code == 0, "the child failed or hung"
                after_the_child = connections()
                with rig.on_time("the parent's next call"):
                    assert await rig.call(await rig.messages(["parent"])) == []
        if "connections" not in self.lacks:
            assert after_the_child > before_the_child, "the child made no connection of its own"
            for_each_call = before_the_child - at_first  # Some handlers keep no connection.
            made = connections() - after_the_child
            assert made <= for_each_call, "the parent had to connect again"
        await rig.has_exactly(["first", "second", "child", "parent"])

    async def test_it_closes_on_time_after_a_call_that_got_no_answer(self, rig: Rig) -> None:
        self.needs("silence")
        messages = await rig.messages(["unanswered"])
        async with rig.connected():
            await rig.go_silent()
            with anyio.move_on_after(self.moment):
                await rig.call(messages)
            with rig.on_time("aclose"):
                await HandlerWrapper(rig.handler).aclose()


async def _deliver_singly(rig: Rig, texts: list[str]) -> None:
    """The calls overlap, because an asyncio lock is tied to a loop only once it is contended."""
    sender = rig.sender(requests_per_worker=1, retry=RetryPolicy(max_attempts=1))
    rig.enqueue(sender, texts)
    await rig.drain(sender)


@contextmanager
def _collecting_only_new_objects() -> Iterator[None]:
    """A full collection in a forked child would copy all the memory of a large test suite."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
