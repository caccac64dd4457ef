"""The steps that the contract's tests are made of."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

import anyio

from ... import (
    HandlerWrapper,
    Message,
    MessageHandler,
    QueueMessageSender,
    RetryPolicy,
    SenderSettings,
)
from ...toolkit import mark_failed, marked
from ..destination import Faults, Received
from ..fake import FakeHandler

Reader = Callable[[], Iterable[Received] | Awaitable[Iterable[Received]]]

SETTINGS = SenderSettings(
    retry=RetryPolicy(initial_delay=0.01, max_delay=0.05),
    requests_per_worker=10_000,
    min_batch_interval=0,
    shutdown_timeout=0,
)


def numbered(count: int, prefix: str = "m") -> list[str]:
    return [f"{prefix}-{number:04}" for number in range(count)]


async def result_of(function: Callable[..., Any], *arguments: object) -> Any:
    """Call a function of the user's, which may be plain or async."""
    result = function(*arguments)
    return await result if inspect.isawaitable(result) else result


@dataclass
class Rig:
    """Holds one test's handler and destination. Tests name each message by its text."""

    handler: MessageHandler
    reader: Reader
    faults: Faults
    channel: str
    payload_of: Callable[[str], Any]
    promptly: float
    patience: float
    read_lag: float

    # Through a sender.

    def sender(
        self,
        handler: MessageHandler | None = None,
        *,
        ordered: bool = False,
        on_failure: MessageHandler | None = None,
        **settings: Any,
    ) -> QueueMessageSender:
        sender = QueueMessageSender(replace(SETTINGS, **settings), on_failure=on_failure)
        sender.add_message_handler(handler or self.handler, self.channel, ordered=ordered)
        return sender

    def enqueue(self, sender: QueueMessageSender, texts: list[str], **options: Any) -> None:
        for text in texts:
            sender.enqueue(self.payload_of(text), self.channel, **options)

    async def flush(self, sender: QueueMessageSender) -> None:
        is_sent = await sender.flush(self.patience)
        assert is_sent, f"not every message was sent: {sender.health()}"

    async def drain(self, sender: QueueMessageSender) -> None:
        """Start the sender, send all that it holds, and close it."""
        async with sender:
            await self.flush(sender)

    async def deliver(self, texts: list[str], **options: Any) -> None:
        sender = self.sender()
        self.enqueue(sender, texts, **options)
        await self.drain(sender)

    # Without a sender, which would make up for some of a handler's mistakes.

    async def messages(self, texts: list[str], **options: Any) -> list[Message]:
        """As many of the texts as fit in one batch, encoded and checked for the handler."""
        fake = FakeHandler(like=self.handler)
        sender = self.sender(fake)
        self.enqueue(sender, texts, **options)
        await self.drain(sender)
        return fake.messages[: len(fake.batches[0])]

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Within the block the handler is open, and has delivered the message "first"."""
        wrapper = HandlerWrapper(self.handler)
        try:
            with anyio.fail_after(self.patience):
                await wrapper.open()
                unsent = await self.call(await self.messages(["first"]))
            assert not unsent, f"the first call failed: {unsent[0].last_error}"
            yield
        finally:
            with anyio.move_on_after(self.promptly):
                await wrapper.aclose()

    async def call(self, messages: list[Message]) -> list[Message]:
        """Call `send_batch` once, and return the messages that a sender would not count as sent."""
        try:
            returned = await HandlerWrapper(self.handler).send_batch(messages, self.channel)
        except Exception as error:
            mark_failed(messages, error)
            return marked(messages)
        is_valid = isinstance(returned, list) and all(each in messages for each in returned)
        assert is_valid, "send_batch must return a list of messages of its batch"
        return list(returned)

    async def call_until_sent(self, texts: list[str]) -> None:
        """Retry as a sender does. A client library may take a while to see a recovery."""
        unsent = await self.messages(texts)
        # A dead connection shows only by a timeout, so the first timeouts are short.
        timeout = self.promptly / 16
        with anyio.move_on_after(self.patience):
            while unsent:
                with anyio.move_on_after(timeout):
                    unsent = await self.call(unsent)
                timeout = min(2 * timeout, self.promptly)
                await anyio.sleep(SETTINGS.retry.initial_delay if unsent else 0)
        assert not unsent, f"the handler did not recover: {unsent[0].last_error}"

    @contextmanager
    def on_time(self, what: str, after: float = 0) -> Iterator[None]:
        """The block must end promptly. This also catches one that blocks or shields itself."""
        seconds = after + self.promptly
        began_at = monotonic()
        with anyio.move_on_after(seconds) as scope:
            yield
        is_on_time = not scope.cancelled_caught and monotonic() - began_at < seconds
        assert is_on_time, f"{what} took more than {self.promptly} s"

    # The destination.

    async def go_down(self) -> None:
        await result_of(self.faults.go_down)

    async def go_silent(self) -> None:
        await result_of(self.faults.go_silent)

    async def recover(self) -> None:
        await result_of(self.faults.recover)

    async def read(self) -> list[Received]:
        return [
            each._replace(text=each.text.decode()) if isinstance(each.text, bytes) else each
            for each in await result_of(self.reader)
        ]

    async def wait_for(self, texts: list[str]) -> list[Received]:
        """Return all that has arrived, once it includes these. A reader may lag a little."""
        deadline = monotonic() + self.read_lag
        while True:
            arrived = await self.read()
            missing = set(texts) - {each.text for each in arrived}
            if not missing:
                return arrived
            if monotonic() > deadline:
                raise AssertionError(f"{len(missing)} never arrived, such as {min(missing):.40}")
            await anyio.sleep(0.02)

    async def has_exactly(self, texts: list[str]) -> None:
        """These have arrived, each once, in any order, and nothing else has."""
        arrived = [str(each.text) for each in await self.wait_for(texts)]
        assert sorted(arrived) == sorted(texts)
