"""Corrections to an outcome on an ordered channel, so that no message passes one of its key."""

from .handler import Outcome
from .message import Message, history_of


def keep_keys_together(messages: list[Message], outcome: Outcome) -> Outcome:
    """Have all the unsent messages of a key wait where the first of them does, side by side."""
    unsent = {*outcome.failed, *outcome.postponed}
    runs: dict[str | None, list[Message]] = {}
    for message in messages:
        if message in unsent:
            runs.setdefault(message.key, []).append(message)
    failed: list[Message] = []
    postponed: list[Message] = []
    for run in runs.values():
        first = history_of(run[0])
        for history in map(history_of, run):
            history.verdict, history.pace = first.verdict, first.pace
        (postponed if first.verdict in ("postponed", "throttled") else failed).extend(run)
    return outcome._replace(failed=failed, postponed=postponed)


def resend_followers(
    messages: list[Message], retried: list[Message], confirmed: list[Message]
) -> tuple[list[Message], list[Message]]:
    """Move to the retry each confirmed message that passed a failed one of its key."""
    is_retried, is_confirmed = set(retried), set(confirmed)
    failed_keys = set()
    again, sent = [], []
    for message in messages:
        if message in is_retried:
            failed_keys.add(message.key)
            again.append(message)
        elif message in is_confirmed and message.key in failed_keys:
            again.append(message.defer("an earlier message of its key failed"))
        elif message in is_confirmed:
            sent.append(message)
    return again, sent
