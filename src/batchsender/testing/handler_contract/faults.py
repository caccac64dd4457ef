"""A destination that is down, is silent, cuts the connection, or fails part of a batch."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
import pytest

from ... import HandlerWrapper, Message
from .base import Base
from .rig import Rig, numbered, result_of

#: These verdicts say that a message is at fault, and lead to its being given up.
BLAMING = {"rejected", "refused", "too_large"}


class FaultTests(Base):
    async def test_a_message_that_is_failed_alone_is_returned(
        self, rig: Rig, refuse_once: Callable[[str], object] | None
    ) -> None:
        if refuse_once is None:
            pytest.skip("it has no refuse_once")
        messages = await rig.messages(numbered(3))
        texts = dict(zip(messages, numbered(3), strict=False))
        refused = messages[len(messages) // 2]
        async with rig.connected():
            await result_of(refuse_once, texts[refused])
            unsent = await rig.call(messages)
        assert refused in unsent
        await rig.wait_for([texts[each] for each in messages if each not in unsent])

    async def test_a_destination_that_is_down_at_the_start_gets_everything_later(
        self, rig: Rig
    ) -> None:
        await rig.go_down()
        async with rig.sender() as sender:
            rig.enqueue(sender, numbered(3))
            may_wait = "prompt failure" in self.lacks
            with anyio.move_on_after(self.moment if may_wait else self.promptly):
                while sender.pending_message_count and not sender.stats().retried:
                    await anyio.sleep(0.002)
            assert not sender.sent_message_count, "it counted a lost message as sent"
            assert not sender.failed_message_count, "it gave up a message in an outage"
            await rig.recover()
            await rig.flush(sender)
        await rig.wait_for(numbered(3))

    async def test_a_call_that_fails_is_neither_retried_nor_sent_later(
        self, rig: Rig, faults: Any
    ) -> None:
        messages = await rig.messages(numbered(3))
        is_counting = "connections" not in self.lacks
        async with rig.connected():
            await rig.go_down()
            await self._fails_whole(rig, messages)  # This one may use up the old connection.
            before = faults.connections if is_counting else 0
            await self._fails_whole(rig, messages)
            if is_counting:
                assert faults.connections - before <= self.connections_per_call, "it retries"
            await rig.recover()
            await rig.call_until_sent(["later"])
            await anyio.sleep(self.moment)
        assert {each.text for each in await rig.wait_for(["later"])} == {"first", "later"}

    async def test_a_call_whose_connection_is_cut_returns_its_messages(self, rig: Rig) -> None:
        self.needs("silence")
        messages = await rig.messages(numbered(3))

        async def cut_soon() -> None:
            await anyio.sleep(self.moment)
            await rig.go_down()

        async with rig.connected():
            await rig.go_silent()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(cut_soon)
                await self._fails_whole(rig, messages, after=self.moment)
            await rig.recover()
            await rig.call_until_sent(["later"])
        await rig.wait_for(["later"])

    async def test_a_call_that_gets_no_answer_can_be_cancelled_and_the_next_one_works(
        self, rig: Rig
    ) -> None:
        self.needs("silence")
        messages = await rig.messages(numbered(3))
        async with rig.connected():
            await rig.go_silent()
            with rig.on_time("cancelling", after=self.moment), anyio.move_on_after(self.moment):
                assert await rig.call(messages) == messages, "it did not wait for an answer"
            await rig.recover()
            await rig.call_until_sent(["later"])
        await rig.wait_for(["later"])

    async def test_an_open_that_gets_no_answer_can_be_cancelled_and_tried_again(
        self, rig: Rig
    ) -> None:
        self.needs("silence")
        await rig.go_silent()
        with (
            rig.on_time("cancelling", after=self.moment),
            anyio.move_on_after(self.moment),
            suppress(Exception),
        ):
            await HandlerWrapper(rig.handler).open()
        await rig.recover()
        sender = rig.sender(handler_timeout=self.promptly)
        rig.enqueue(sender, ["later"])
        await rig.drain(sender)
        # The first `open` may have succeeded, and a handler may count its users, as a queue does.
        await HandlerWrapper(rig.handler).aclose()
        await rig.wait_for(["later"])

    async def test_no_payload_or_credential_is_in_an_error_or_a_log(
        self,
        rig: Rig,
        credentials: list[str],
        refuse_once: Callable[[str], object] | None,
        caplog: pytest.LogCaptureFixture,
    ) -> None:
        caplog.set_level(logging.DEBUG, "batchsender")
        said = [repr(rig.handler), rig.handler.destination_name(rig.channel)]
        messages = await rig.messages(["private-text"])
        async with rig.connected():
            if refuse_once:
                await result_of(refuse_once, "private-text")
                said += [str(each.last_error) for each in await rig.call(messages)]
            await rig.go_down()
            await self._fails_whole(rig, messages)
            said += [str(messages[0].last_error), str(rig.handler.why_blocked())]
        with anyio.move_on_after(self.moment):
            try:
                await HandlerWrapper(rig.handler).open()
            except Exception:
                logging.getLogger("batchsender").debug("open failed", exc_info=True)
        await HandlerWrapper(rig.handler).aclose()
        for secret in ("private-text", *credentials):
            assert [text for text in (*said, caplog.text) if secret in text] == []

    async def _fails_whole(self, rig: Rig, messages: list[Message], after: float = 0) -> None:
        """One call must return every message, and blame none of them."""
        may_wait = "prompt failure" in self.lacks
        with (
            rig.on_time("a call to a destination that is down", after + self.moment),
            anyio.move_on_after(after + self.moment if may_wait else None),
        ):
            assert await rig.call(messages) == messages, "it counted a lost message as sent"
        assert BLAMING.isdisjoint(each.verdict for each in messages)
