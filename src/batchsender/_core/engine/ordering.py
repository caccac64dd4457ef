"""Corrections to an outcome on an ordered channel, so that no message passes one of its key.

The rule behind them: the unsent messages at the front of a key wait together in one place, and
the buffer holds back the rest of that key until they are settled.
"""

from ..handler import Outcome
from ..message import Message, history_of


def resend_followers(messages: list[Message], outcome: Outcome) -> None:
    """Count as failed each confirmed message that passed an unsent one of its key."""
    unsent = {*outcome.failed, *outcome.delayed}
    confirmed = set(outcome.sent)
    broken_keys = set()
    outcome.sent = []
    for message in messages:
        if message in unsent:
            broken_keys.add(message.key)
        elif message in confirmed and message.key in broken_keys:
            outcome.failed.append(message.defer("an earlier message of its key failed"))
        elif message in confirmed:
            outcome.sent.append(message)


def pop_key(messages: list[Message], key: str | None) -> list[Message]:
    """For a probe that was delayed: the rest of its key must leave its batch and wait with it."""
    followers = [message for message in messages if message.key == key]
    messages[:] = [message for message in messages if message.key != key]
    return followers


def keep_keys_together(messages: list[Message], outcome: Outcome) -> None:
    """Have each unsent message wait where the first unsent message of its key waits.

    If any of them has a `retry_after`, they all wait for the longest one instead.
    The delayed messages of a key end up side by side, so a turn divides at most one key.
    """
    failed = set(outcome.failed)
    unsent = failed.union(outcome.delayed)
    runs: dict[str | None, list[Message]] = {}
    for message in filter(unsent.__contains__, messages):
        runs.setdefault(message.key, []).append(message)
    outcome.delayed = []
    for run in runs.values():
        histories = list(map(history_of, run))
        delay = max(history.retry_after or 0 for history in histories)
        if delay or run[0] not in failed:
            limiter = None if delay else histories[0].limiter
            for history in histories:
                history.limiter = limiter
                history.retry_after = delay or None
            outcome.delayed += run
    unsent.difference_update(outcome.delayed)
    outcome.failed = list(filter(unsent.__contains__, messages))


def split_by_key(messages: list[Message], count: int) -> list[list[Message]]:
    """At most `count` parts, each with about as many keys, and each in the messages' order."""
    keys = dict.fromkeys(message.key for message in messages)
    parts: list[list[Message]] = [[] for _ in range(min(count, len(keys)))]
    part_of = {key: parts[number * len(parts) // len(keys)] for number, key in enumerate(keys)}
    for message in messages:
        part_of[message.key].append(message)
    return parts
