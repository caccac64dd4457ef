"""The sender for programs with no event loop: a `QueueMessageSender` on a thread of its own."""

import logging
import os
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import Empty
from time import monotonic
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack

from ..errors import UndeliveredError, WouldDeadlock
from ..forks import keep_inherited, renew_after_fork
from ..handler import MessageHandler, describe
from ..health import Health
from ..message import Message
from ..runtime.session import GRACE_SECONDS
from ..sender import Headers, QueueMessageSender, lifecycle_of
from ..settings import DestinationOptions, SenderSettings
from ..stats import Stats
from . import process
from .loop_thread import LoopThread

T = TypeVar("T")

START_PATIENCE_SECONDS = 5.0
SPOOLED_FLUSH_SECONDS = 0.5  # at exit, when an outage is no reason to wait


class BlockingSender:
    """`QueueMessageSender` in blocking form. It starts on first use, and drains at exit.

    Every method is safe from any thread. In a forked child it is empty and not yet started.
    """

    def __init__(
        self,
        settings: SenderSettings | None = None,
        *,
        name: str = "default",
        on_failure: MessageHandler | Callable[[list[Message]], object] | None = None,
        logger: logging.Logger | None = None,
        spool: str | os.PathLike[str] | None = None,
    ) -> None:
        self._sender = QueueMessageSender(
            settings, name=name, on_failure=on_failure, logger=logger, spool=spool
        )
        self._has_a_spool = spool is not None
        self._lifecycle = lifecycle_of(self._sender)
        self._lifecycle.hand_to_a_blocking_sender()
        self._made_at = monotonic()
        self._is_unused = True
        self._thread = self._new_thread()
        renew_after_fork(self._after_fork)

    def _new_thread(self) -> LoopThread:
        lifecycle = self._lifecycle  # The thread must not keep this object alive.
        return LoopThread(f"batchsender-{self.name}", lambda: lifecycle.has_a_live_session)

    def _after_fork(self) -> None:
        keep_inherited(self._thread)
        self._thread = self._new_thread()
        self._start_on_next_use()

    def _start_on_next_use(self) -> None:
        self._is_unused = True

    @property
    def name(self) -> str:
        return self._sender.name

    @property
    def settings(self) -> SenderSettings:
        return self._sender.settings

    def add_message_handler(
        self,
        handler: MessageHandler,
        channel: str | None = None,
        *,
        ordered: bool = False,
        **options: Unpack[DestinationOptions],
    ) -> None:
        """Send `channel` to `handler`; with no channel, every one that has none of its own."""
        self._sender.add_message_handler(handler, channel, ordered=ordered, **options)

    def set_channel_weight(self, channel: str, weight: float) -> None:
        """Set the channel's share of worker time among those with a backlog (default 1)."""
        self._sender.set_channel_weight(channel, weight)

    # Sending.

    def enqueue(
        self, payload: Any, channel: str, *, key: str | None = None, headers: Headers = None
    ) -> None:
        """Accept the message or raise. Never waits for room; safe from threads and signals."""
        if self._is_unused:
            self._start_on_first_use(START_PATIENCE_SECONDS)
        self._sender.enqueue(payload, channel, key=key, headers=headers)

    def enqueue_many(self, payloads: Iterable[Any], channel: str) -> None:
        """As `enqueue`, for all of the payloads or none."""
        self._start_on_first_use(START_PATIENCE_SECONDS)
        self._sender.enqueue_many(payloads, channel)

    def put(
        self,
        payload: Any,
        channel: str,
        *,
        key: str | None = None,
        headers: Headers = None,
        timeout: float | None = None,
    ) -> None:
        """As `enqueue`, but wait up to `timeout` for room. Interrupted there, it accepts none."""
        if self._thread.is_current:
            raise WouldDeadlock("put() would block the sender's own loop; use enqueue()")
        self._start_on_first_use()
        self._sender.put_blocking(payload, channel, key=key, headers=headers, timeout=timeout)

    put_blocking = put

    def send(
        self,
        payload: Any,
        channel: str,
        *,
        key: str | None = None,
        headers: Headers = None,
        timeout: float | None = None,
    ) -> None:
        """As `put`, then wait until the destination confirms the message or it is given up.

        `timeout` bounds only the wait for room. Interrupting after that leaves delivery as it was.
        """
        send = partial(self._sender.send, key=key, headers=headers, timeout=timeout)
        self._wait_for("send()", partial(send, payload, channel))

    # Waiting.

    def wait_for_idle(self, timeout: float | None = None) -> bool:
        """True once every message is sent or given up; False if `timeout` passes first."""
        return self._watch("wait_for_idle()", self._sender.wait_for_idle, timeout)

    def flush(self, timeout: float | None = None) -> bool:
        """As `wait_for_idle`, for the messages accepted before this call. It ends any linger."""
        return self._watch("flush()", self._sender.flush, timeout)

    def _watch(
        self, call: str, watch: Callable[[float | None], Awaitable[bool]], timeout: float | None
    ) -> bool:
        # This limit matters only if an async handler blocks the loop.
        patience = None if timeout is None else max(timeout, GRACE_SECONDS)
        try:
            return self._wait_for(call, partial(watch, timeout), patience)
        except Empty:
            return False

    def _wait_for(
        self, call: str, work: Callable[[], Awaitable[T]], patience: float | None = None
    ) -> T:
        self._check_that_waiting_can_end(call)
        self._start_on_first_use()
        errand = self._thread.submit(work, copy_context())  # which holds the caller's trace
        try:
            return errand.result(patience)
        except BaseException:
            self._thread.cancel(errand)
            raise

    def _check_that_waiting_can_end(self, call: str) -> None:
        if self._thread.is_current:
            raise WouldDeadlock(f"{call} in the sender's own handler would wait for that handler")
        self._lifecycle.prepare_to_block(call)

    # Counts.

    def stats(self) -> Stats:
        """A frozen snapshot."""
        return self._sender.stats()

    def health(self) -> Health:
        """Whether each channel is flowing, backing off or blocked."""
        self._start_on_first_use(START_PATIENCE_SECONDS)  # or a probe would keep all use away
        return self._sender.health()

    @property
    def enqueued_message_count(self) -> int:
        return self._sender.enqueued_message_count

    @property
    def sent_message_count(self) -> int:
        return self._sender.sent_message_count

    @property
    def failed_message_count(self) -> int:
        return self._sender.failed_message_count

    @property
    def pending_message_count(self) -> int:
        return self._sender.pending_message_count

    @property
    def undelivered(self) -> list[Message]:
        """What the latest close could neither send nor pass to `on_failure`."""
        return self._sender.undelivered

    # Starting and closing.

    def start(self) -> None:
        """Begin now and not on first use, or again after `close`. Does nothing if running."""
        if self._lifecycle.is_running:
            return
        if self._lifecycle.has_a_live_session:
            self._check_that_waiting_can_end("start()")
        process.prepare_to_start(self)
        self._thread.submit(partial(self._start, again=True)).result()

    def _start_on_first_use(self, patience: float | None = None) -> None:
        """Past `patience`, the caller may be holding up the start, so its message is buffered."""
        if self._is_unused and not self._thread.is_current:
            process.prepare_to_start(self)
            process.check_that_an_exit_will_follow()
            with suppress(Empty):
                self._thread.submit(self._start).result(patience)

    async def _start(self, *, again: bool = False) -> None:
        if self._is_unused or again:
            await self._sender.start()
            self._is_unused = False
            process.remember(self)  # a close that this waited for has forgotten it

    def close(self, timeout: float | None = None) -> None:
        """Refuse new messages, and send the rest for up to `timeout` (`shutdown_timeout`).

        What is left goes to `on_failure`. Without one, or if it fails, raises UndeliveredError.
        """
        if leftovers := self._close(timeout):
            raise UndeliveredError(leftovers)

    def _close(self, timeout: float | None) -> list[Message]:
        async def close(seconds: float) -> list[Message]:
            self._is_unused = False
            leftovers = await self._lifecycle.close(seconds)
            if not self._lifecycle.has_a_live_session:
                process.forget(self)
            return leftovers

        self._check_that_waiting_can_end("close()")
        if not (self._is_unused or self._lifecycle.has_a_live_session):
            return []
        seconds = self.settings.shutdown_timeout if timeout is None else max(timeout, 0)
        afterward = self._lifecycle.state.most_seconds_to_save + self.settings.handler_timeout
        try:
            errand = self._thread.submit(partial(close, seconds))
            return errand.result(seconds + afterward + 4 * GRACE_SECONDS)
        except Empty:
            return self._give_up_on_the_loop()
        except (KeyboardInterrupt, SystemExit):
            self._thread.submit(partial(close, 0))
            raise

    def _give_up_on_the_loop(self) -> list[Message]:
        """An async handler blocks it, so this thread has to count and log what is left."""
        self._lifecycle.finish_without_the_loop()
        return self.undelivered

    def _flush_for_exit(self) -> None:
        if self._lifecycle.has_a_live_session:
            seconds = self.settings.shutdown_timeout / 2
            self.flush(min(seconds, SPOOLED_FLUSH_SECONDS) if self._has_a_spool else seconds)

    def _close_for_exit(self, spent: float) -> None:
        """Leftovers are not raised, since nobody could catch them; the sender has logged them."""
        try:
            self._close(self.settings.shutdown_timeout - spent)
        except (KeyboardInterrupt, SystemExit):
            self._close(0)
        except Exception as error:
            if count := self.pending_message_count:
                text = "%d message(s) are lost, because the sender could not start: %s"
                self._lifecycle.logger.error(text, count, describe(error))

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self._close(None)  # the body's error comes first; see `undelivered`

    def __repr__(self) -> str:
        return f"<BlockingSender {self.name!r}>"
