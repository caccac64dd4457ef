"""What arrives while the destination works."""

from collections.abc import Callable, Iterable
from copy import deepcopy

import anyio
import pytest

from ... import HandlerWrapper, InvalidMessage, Message
from ...queues import delivery
from ..destination import Received
from ..fake import FakeHandler
from .base import Base
from .rig import Rig, numbered, result_of

HEADERS = {"tenant": "acme", "trace": "a b/c"}
KEYS = ("a", "b", "c")


class DeliveryTests(Base):
    async def test_each_message_arrives_once_and_unchanged(self, rig: Rig) -> None:
        texts = [*numbered(12), "naïve 日本語 🙂", "\"quotes\" 'and' \\ <&> %s {0}"]
        await rig.deliver(texts)
        await rig.has_exactly(texts)

    async def test_each_message_arrives_with_its_own_key(self, rig: Rig) -> None:
        self.needs("keys")
        keys = {"one": "user-1", "two": "user-2", "three": "user-1"}
        sender = rig.sender()
        for text, key in keys.items():
            rig.enqueue(sender, [text], key=key)
        await rig.drain(sender)
        assert {each.text: each.key for each in await rig.wait_for(list(keys))} == keys

    async def test_headers_arrive_or_are_refused_but_never_dropped(self, rig: Rig) -> None:
        sender = rig.sender()
        if "headers" in self.lacks:
            with pytest.raises(InvalidMessage):
                rig.enqueue(sender, ["with"], headers=HEADERS)
            return
        rig.enqueue(sender, ["with"], headers=HEADERS)
        rig.enqueue(sender, ["without"])
        await rig.drain(sender)
        found = {each.text: each.headers or {} for each in await rig.wait_for(["with", "without"])}
        assert {name: found["with"].get(name) for name in HEADERS} == HEADERS
        assert HEADERS.keys().isdisjoint(found["without"])

    async def test_several_calls_may_run_at_once(self, rig: Rig) -> None:
        count = min(2, rig.handler.max_batch_messages)
        groups = [numbered(count, f"call{number}") for number in range(4)]
        batches = [await rig.messages(texts) for texts in groups]
        unsent: list[Message] = []

        async def call(batch: list[Message]) -> None:
            unsent.extend(await rig.call(batch))

        async with rig.connected():
            with anyio.fail_after(self.patience):
                async with anyio.create_task_group() as calls:
                    for batch in batches:
                        calls.start_soon(call, batch)
        assert [each.last_error for each in unsent] == []
        await rig.has_exactly(["first", *(text for texts in groups for text in texts)])

    async def test_a_call_leaves_its_messages_fit_for_another_handler(self, rig: Rig) -> None:
        headers = None if "headers" in self.lacks else HEADERS
        messages = await rig.messages(numbered(2), key="a", headers=headers)
        before = deepcopy([(each.payload, each.key, each.headers) for each in messages])
        async with rig.connected():
            assert await rig.call(messages) == []
        assert [(each.payload, each.key, each.headers) for each in messages] == before

    async def test_it_takes_the_copies_that_a_wrapper_makes(self, rig: Rig) -> None:
        [other] = await rig.messages(["rewritten"])

        class Rewriting(HandlerWrapper):
            async def send_batch(self, messages: list[Message], channel: str) -> Iterable[Message]:
                originals = {each.copy(other.payload): each for each in messages}
                unsent = await super().send_batch(list(originals), channel)
                return [originals[copy].mark_like(copy) for copy in unsent]

        sender = rig.sender(Rewriting(rig.handler))
        rig.enqueue(sender, ["original"])
        await rig.drain(sender)
        await rig.has_exactly(["rewritten"])

    async def test_it_takes_dead_letters_whatever_their_headers(self, rig: Rig) -> None:
        """Their headers were meant for another destination, and to refuse one is to lose it."""
        rejecting = FakeHandler()
        rejecting.reject(*map(rig.payload_of, ["plain", "with headers", "with options"]))
        sender = rig.sender(rejecting, on_failure=rig.handler)
        rig.enqueue(sender, ["plain"])
        rig.enqueue(sender, ["with headers"], key="a", headers=HEADERS)
        rig.enqueue(sender, ["with options"], headers=delivery(priority=1, ttl=600))
        await rig.drain(sender)
        await rig.has_exactly(["plain", "with headers", "with options"])
        if "keys" not in self.lacks:
            assert {each.text: each.key for each in await rig.read()}["with headers"] == "a"

    async def test_an_ordered_channel_keeps_the_order_of_each_key(
        self, rig: Rig, refuse_once: Callable[[str], object] | None
    ) -> None:
        self.needs("order")
        sequences = {key: numbered(4, str(key)) for key in (*KEYS, None)}
        if refuse_once:
            await result_of(refuse_once, sequences["b"][1])
        sender = rig.sender(ordered=True)
        for position in range(4):
            for key, texts in sequences.items():
                rig.enqueue(sender, [texts[position]], key=key)
        await rig.drain(sender)
        arrived = await rig.wait_for([text for texts in sequences.values() for text in texts])
        for texts in sequences.values():
            assert _in_order_of_last_arrival(arrived, texts) == texts


def _in_order_of_last_arrival(arrived: list[Received], texts: list[str]) -> list[str]:
    """A message that overtook a failed one is sent again after it, so its last copy counts."""
    positions = {each.text: position for position, each in enumerate(arrived)}
    return sorted(texts, key=positions.__getitem__)
