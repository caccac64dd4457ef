"""`enqueue` refuses what could never be sent, and the destination takes all the rest."""

from bisect import bisect_left
from typing import Any

import anyio
import pytest

from ... import InvalidMessage, MessageTooLarge, RetryPolicy
from ...toolkit import MIB, NO_LIMIT
from ..fake import FakeHandler
from .base import Base
from .rig import Rig, numbered

#: A limit beyond these is not tried, since the test would be slow.
MOST_MESSAGES = 10_000
MOST_BYTES = 32 * MIB
#: The room that is left in each message for what `payload_of` and the codec add to its text.
OVERHEAD_BYTES = 32

AWKWARD: dict[str, dict[str, Any]] = {
    "empty key": {"key": ""},
    "long key": {"key": "k" * 2000},
    "key that is not ASCII": {"key": "clé 🙂"},
    "key with a line break": {"key": "a\r\nb"},
    "key with a lone surrogate": {"key": "\ud800"},
    "empty header": {"headers": {"note": ""}},
    "header that is not ASCII": {"headers": {"clé": "🙂"}},
    "header with a line break": {"headers": {"note": "a\r\nb"}},
    "header with a lone surrogate": {"headers": {"note": "\ud800"}},
    "header with a long name": {"headers": {"n" * 300: "value"}},
    "headers that are not text": {"headers": {"count": 1, "tags": ["a"], "none": None}},
    "many headers": {"headers": dict.fromkeys(numbered(50), "value")},
}


class LimitTests(Base):
    async def test_enqueue_refuses_invalid_messages(
        self, rig: Rig, invalid_messages: list[dict[str, Any]]
    ) -> None:
        self.needs("checks")
        if not invalid_messages:
            pytest.skip("it names no invalid_messages")
        valid = {"payload": rig.payload_of("private-text"), "channel": rig.channel}
        for arguments in invalid_messages:
            sender = rig.sender()
            if arguments.get("channel", rig.channel) != rig.channel:
                sender.add_message_handler(rig.handler, arguments["channel"])
            with pytest.raises(InvalidMessage) as refusal:
                sender.enqueue(**valid | arguments)
            assert "private-text" not in str(refusal.value)

    async def test_an_awkward_key_or_header_is_refused_or_delivered(self, rig: Rig) -> None:
        given_up = FakeHandler()
        sender = rig.sender(on_failure=given_up if "checks" in self.lacks else None)
        accepted = ["ordinary"]
        rig.enqueue(sender, accepted)
        for text, options in AWKWARD.items():
            try:
                rig.enqueue(sender, [text], **options)
            except InvalidMessage:
                continue
            accepted.append(text)
        await rig.drain(sender)
        rejected = given_up.values
        await rig.has_exactly([text for text in accepted if rig.payload_of(text) not in rejected])

    async def test_the_largest_message_that_enqueue_accepts_is_delivered(self, rig: Rig) -> None:
        limit = rig.handler.max_message_bytes
        if limit == NO_LIMIT:
            limit = rig.handler.max_batch_bytes
        if limit > MOST_BYTES:
            pytest.skip("it has no limit on a message's size that is small enough to try")

        def is_refused(length: int) -> bool:
            sender = rig.sender(FakeHandler(like=rig.handler))
            try:
                rig.enqueue(sender, ["x" * length], key="a")
            except MessageTooLarge:
                return True
            return False

        if not is_refused(limit + 1):
            pytest.skip("its codec compresses, so the largest message is not known")
        largest = "x" * (bisect_left(range(limit + 1), True, key=is_refused) - 1)
        sender = rig.sender(retry=RetryPolicy(max_attempts=1))
        rig.enqueue(sender, [largest], key="a")
        await rig.drain(sender)
        await rig.wait_for([largest])

    async def test_a_batch_at_its_limits_is_delivered(self, rig: Rig) -> None:
        handler = rig.handler
        count = handler.max_batch_messages if handler.max_batch_messages <= MOST_MESSAGES else 100
        length = 0
        if handler.max_batch_bytes <= MOST_BYTES:
            length = min(handler.max_batch_bytes // count, handler.max_message_bytes // 2)
        texts = [text.ljust(length - OVERHEAD_BYTES, "x") for text in numbered(count)]
        messages = await rig.messages(texts)
        async with rig.connected():
            unsent = messages
            with anyio.fail_after(self.patience):
                # A handler may leave part of a batch for a later call, but may not fail it.
                while unsent := await rig.call(unsent):
                    assert [each.last_error for each in unsent if each.verdict != "postponed"] == []
        await rig.wait_for(texts[: len(messages)])
