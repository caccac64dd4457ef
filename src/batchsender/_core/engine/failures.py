"""Messages that are given up, on their way to `on_failure`."""

from collections import deque
from dataclasses import dataclass
from itertools import islice

from ..binding import HandlerBinding
from ..message import Message, count_within, history_of, total_size
from ..settings import SenderSettings
from .channel import Channel

LEAST_BACKLOG = 100_000


@dataclass(eq=False, slots=True)
class Report:
    """One call of `on_failure`."""

    channel: Channel  # of its first message
    reasons: dict[Message, str | None]  # its messages, and why each was given up


class FailureBacklog:
    """A function gets all that wait in one call at a time, so it may simply append to a file.

    A handler gets batches as it always does: of one channel, within its limits, several at once.
    """

    def __init__(
        self, binding: HandlerBinding, settings: SenderSettings, is_function: bool
    ) -> None:
        self.binding = binding
        self._settings = settings
        self._is_function = is_function
        self._waiting: dict[str | None, tuple[Channel, deque[Message]]] = {}
        self.running: dict[Report, None] = {}
        self._count = self._bytes = 0

    @property
    def is_swamped(self) -> bool:
        """A slow `on_failure` must not let memory grow, so at some point admission stops."""
        return (
            self._count >= max(self._settings.max_pending, LEAST_BACKLOG)
            or self._bytes >= self._settings.max_total_bytes
        )

    def add(self, channel: Channel, messages: list[Message]) -> None:
        group = None if self._is_function else channel.name
        self._waiting.setdefault(group, (channel, deque()))[1].extend(messages)
        self._count += len(messages)
        self._bytes += total_size(messages)

    def begin(self, *, everything: bool = False) -> list[Report]:
        most = 1 if self._is_function else self._settings.max_concurrency
        begun = []
        while self._waiting and (everything or len(self.running) < most):
            group, (channel, waiting) = next(iter(self._waiting.items()))
            messages = list(islice(waiting, self.binding.batch_size))
            del messages[count_within(messages, self.binding.batch_bytes) :]
            report = Report(channel, {message: message.last_error for message in messages})
            self.running[report] = None
            begun.append(report)
            for _ in messages:
                history = history_of(waiting.popleft())
                history.verdict = history.pace = None
            if not waiting:
                del self._waiting[group]
        return begun

    def end(self, report: Report) -> None:
        del self.running[report]
        self._count -= len(report.reasons)
        self._bytes -= total_size(report.reasons)
        for message, reason in report.reasons.items():
            history_of(message).last_error = reason  # not on_failure's own trouble
