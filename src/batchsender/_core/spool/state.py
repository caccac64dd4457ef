"""A sender's state, with the spool's parts in place of those that keep everything in memory."""

import logging
import os
import shlex
from collections.abc import Callable, Mapping
from copy import copy
from math import inf
from os.path import realpath
from typing import Any

from ..binding import HandlerBinding
from ..engine.channel import Channel
from ..engine.destination import Destination
from ..engine.put_waiters import COMMIT_SECONDS
from ..errors import ConfigurationError, SpoolError
from ..handler import MessageHandler
from ..runtime.adapters import payload_type_of
from ..runtime.loop import Waiter
from ..runtime.state import State
from ..settings import SenderSettings
from .admission import SpoolAdmission
from .binding import SpoolBinding
from .completion import SpoolCompletions
from .database import BUSY_SECONDS
from .journal import Journal
from .put_waiters import SpoolPutWaiters
from .writer import Writer

#: How long a close waits for a channel whose calls fail.
FAILING_SECONDS = 0.5
#: How long it waits for a channel that works, but has messages that fail.
RETRYING_SECONDS = 3.0
#: How long a start that has failed waits for the writer to let go of the file.
RELEASE_SECONDS = 1.0


class SpoolState(State):
    """Also owns the journal and the writer.

    Its async methods run on the event loop, and take the lock when they need it.
    """

    admission: SpoolAdmission
    put_waiters: SpoolPutWaiters
    most_seconds_to_save = 2 * BUSY_SECONDS

    def __init__(
        self,
        settings: SenderSettings,
        on_failure: MessageHandler | None,
        logger: logging.Logger,
        path: str | os.PathLike[str],
    ) -> None:
        if settings.when_full != "raise":
            raise ConfigurationError(
                f"when_full={settings.when_full!r} would free no room, since a spool keeps what is "
                "given up; leave it at 'raise'"
            )
        if not isinstance(path, str | os.PathLike) or os.fspath(path) in ("", ":memory:"):
            raise ConfigurationError(f"spool={path!r} is not valid; name a file, as in 'events.db'")
        self._journal = Journal()
        super().__init__(settings, on_failure)
        self._logger = logger
        self._path = os.path.abspath(path)
        self._request_step: Callable[[], object] = lambda: None
        self._writer = Writer(
            self._path, self, self.admission, self.put_waiters, self._after_each_cycle, logger
        )
        self._journal.wake_writer = self._writer.wake

    def _after_each_cycle(self) -> None:
        self._request_step()  # The cycle may have put messages in the buffers.

    def _make_parts(self) -> tuple[SpoolCompletions, SpoolAdmission, SpoolPutWaiters]:
        wake_later = self.lock.wake_later
        completions = SpoolCompletions(self.failures, wake_later, self._journal)
        admission = SpoolAdmission(
            self.settings, self.registry, self.scheduler, completions, self._journal
        )
        return completions, admission, SpoolPutWaiters(admission, wake_later)

    def _make_blank(self) -> "SpoolState":
        return SpoolState(self.settings, self.on_failure, self._logger, self._path)

    def make_binding(self, handler: MessageHandler, ordered: bool) -> HandlerBinding:
        if handler.sqlite_file and realpath(handler.sqlite_file) == realpath(self._path):
            raise ConfigurationError(
                "a sender would empty a queue that is its spool; use two files"
            )
        largest = SpoolBinding.largest_in(self.settings)
        declared, annotated = self.payload_types, payload_type_of(handler)
        return SpoolBinding(
            handler,
            ordered=ordered,
            buffer_bytes=largest,
            type_of=lambda channel: declared.get(channel, annotated),
        )

    def add_binding(
        self, name: str | None, binding: HandlerBinding, options: Mapping[str, Any]
    ) -> Destination:
        destination = super().add_binding(name, binding, options)
        if self._writer.is_sending:  # The file may have messages that waited for this handler.
            self._writer.take_over()
        return destination

    @property
    def spool_error(self) -> SpoolError | None:
        if not self._journal.error and self.admission.is_full_of_given_up:
            url = shlex.quote(f"sqlite:///{self._path}")
            return SpoolError(
                f"the spool is full, and keeps {self._journal.given_up_count} message(s) that were "
                f"given up; run `batchsender retry --all --url {url}` or "
                f"`batchsender purge --failed --url {url}`, or raise max_spool_bytes"
            )
        return copy(self._journal.error)

    @property
    def has_left_messages_behind(self) -> bool:
        return any(list(self.admission.left_behind.values()))

    def count_only_in_memory(self) -> int:
        return self._writer.unwritten_count

    async def open(self, request_step: Callable[[], object], *, for_a_close: bool) -> None:
        """A start that is only for a close goes on even if the file cannot be opened."""
        self._request_step = request_step
        try:
            is_done = await self._wait_for_the_writer(COMMIT_SECONDS, self._writer.take_over)
        except BaseException:
            self.lock.run_when_safe(self._stop_opening)
            raise
        error = copy(self._journal.error)
        if error or not is_done:
            if for_a_close:
                return
            await self._wait_for_the_writer(RELEASE_SECONDS, self._stop_opening)
            raise error or SpoolError(
                f"{self._path!r} did not open in {COMMIT_SECONDS:g} s; check its disk"
            )

    def _stop_opening(self) -> None:
        if not self._writer.is_running:  # Another start() may have succeeded meanwhile.
            self._writer.release()
            if self.admission.is_closed:
                self.abandon_all()

    def open_admission(self) -> None:
        super().open_admission()
        self._writer.run()

    async def drain(self, idle: Waiter) -> None:
        """Stop early in an outage, when the file is the better place for the messages.

        A slow call is waited for. If it were cut off, the next start would only repeat it.
        """
        began_at = self.clock()

        def may_get_through(channel: Channel) -> bool:
            last_chance_at = max(began_at, channel.condition.answered_at) + _patience_for(channel)
            asked_at = channel.attempts[0].started_at if channel.attempts else self.clock()
            return asked_at < last_chance_at

        while not await idle.wait(0.05):
            if not self.lock.run(lambda: any(map(may_get_through, self.registry.busy))):
                return

    def abandon_all(self) -> None:
        super().abandon_all()
        self._writer.close()

    async def save(self) -> None:
        await self._wait_for_the_writer(self.most_seconds_to_save)
        # The writer has done this already, unless it hangs or its thread did not start.
        why = str(self._journal.error or "its disk did not answer")
        self.lock.run(self._writer.give_up_the_unwritten, why)

    async def _wait_for_the_writer(
        self, timeout: float, request: Callable[[], None] = lambda: None
    ) -> bool:
        """Make the request, and return whether the writer got through all of its work in time."""
        waiter = Waiter()

        def request_and_watch() -> None:
            request()
            self._writer.call_when_done(waiter.wake)

        self.lock.run(request_and_watch)
        return await waiter.wait(timeout)


def _patience_for(channel: Channel) -> float:
    """How long after a channel's last delivery a close still waits for a new call."""
    destination = channel.destination
    if channel.condition.is_failing or destination.circuit.is_open or destination.open_error:
        return FAILING_SECONDS
    return RETRYING_SECONDS if channel.retries.waiting and not channel.throttles else inf
