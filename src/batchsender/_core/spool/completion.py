"""With a spool, the end of each message is also a change for the file."""

from collections.abc import Callable
from math import inf

from .. import log_throttle
from ..engine.channel import Channel
from ..engine.completion import Completions, Wake
from ..engine.failures import FailureBacklog
from ..message import Message
from .journal import Journal


class SpoolCompletions(Completions):
    """Adds what is confirmed or given up to the journal. It runs under the sender's lock."""

    keeps_what_is_given_up = True

    def __init__(
        self, failures: FailureBacklog | None, wake_later: Callable[[Wake], None], journal: Journal
    ) -> None:
        super().__init__(failures, wake_later)
        self._journal = journal
        #: The leftovers of the latest close: those that could not be written.
        self._without_a_row: set[Message] = set()

    def confirm(self, channel: Channel, messages: list[Message]) -> None:
        if messages:
            self._journal.add_removed(messages)
        super().confirm(channel, messages)

    def give_up(
        self, channel: Channel, messages: list[Message], *, left_over: bool = False
    ) -> None:
        if left_over:
            self._without_a_row.update(messages)
        elif messages:
            self._journal.add_given_up(messages)
        super().give_up(channel, messages, left_over=left_over)

    def hand_back_given_up(self, messages: list[Message]) -> None:
        """For those that were given up earlier, and that the close's last commit has missed."""
        self._without_a_row.update(messages)
        if self.failures is None:
            self.leftovers += messages
            if messages:
                self.note_loss_between(-inf, -inf)

    def not_kept(self, given_up: list[Message]) -> list[Message]:
        return [message for message in given_up if message in self._without_a_row]

    def reopen(self) -> None:
        super().reopen()
        self._without_a_row.clear()

    def count_as_missing(self, channel: Channel, count: int, why: str) -> None:
        """For rows that were deleted or damaged. They fail, but `on_failure` cannot have them."""
        for tally in channel.tallies:
            tally.failed += count
        self.note_loss_between(-inf, -inf)  # Their times were in their rows.
        self.log.count(log_throttle.MISSING, channel, count, why)
