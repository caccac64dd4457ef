"""The order of each key within one lease. Between leases, the queue keeps it. It never waits."""

from ..._core.engine.ordering import resend_followers
from ..._core.handler import Outcome
from ..._core.message import Message


class KeyOrder:
    """Owns the messages of an ordered lease that are not delivered, oldest first.

    One that is released or given up stays among them. So the rest of its key goes back to the
    queue, which gives it out again only once it has heard what became of that one.
    """

    def __init__(self, messages: list[Message], *, resends: bool) -> None:
        self._undelivered = dict.fromkeys(messages)
        self._resends = resends

    def split(self, batch: list[Message]) -> tuple[list[Message], list[Message]]:
        """Those that may go now, in order, and those that would pass an earlier one."""
        wanted, held_keys = set(batch), set()
        may_go: list[Message] = []
        too_early: list[Message] = []
        for message in self._undelivered:
            if message not in wanted:
                held_keys.add(message.key)
            else:
                (too_early if message.key in held_keys else may_go).append(message)
        return may_go, too_early

    def record(self, outcome: Outcome) -> None:
        """If the handler's `ordering` asks for it, what passed a failure counts as failed too."""
        if self._resends and (outcome.failed or outcome.delayed):
            resend_followers(list(self._undelivered), outcome)
        for message in outcome.sent:
            del self._undelivered[message]

    def pop_followers(self, outcome: Outcome) -> list[Message]:
        """Take out each failure but the first of its key, since only that one is to use a try."""
        if not outcome.failed:
            return []
        failed = set(outcome.failed)
        unsent = failed.union(outcome.delayed)
        keys = set()
        followers: list[Message] = []
        outcome.failed = []
        for message in filter(unsent.__contains__, self._undelivered):
            if message in failed:
                (followers if message.key in keys else outcome.failed).append(message)
            keys.add(message.key)
        return followers
