"""Corrections to an outcome on an ordered channel, so that no message passes one of its key."""

from msgspec.structs import replace

from ..handler import Outcome
from ..message import Message, history_of


def keep_keys_together(
    messages: list[Message], outcome: Outcome, followers: list[Message]
) -> Outcome:
    """If any unsent message of a key waits at a gate, all do, side by side at the same one."""
    unsent, at_gates = {*outcome.failed, *outcome.postponed}, {*outcome.postponed, *followers}
    runs: dict[str | None, list[Message]] = {}
    for message in [*filter(unsent.__contains__, messages), *followers]:
        runs.setdefault(message.key, []).append(message)
    postponed = []
    for run in runs.values():
        if first := next(filter(at_gates.__contains__, run), None):
            for message in run:
                history = history_of(message)
                history.pace = history_of(first).pace
                if message not in at_gates:
                    history.verdict = "throttled"  # so that its attempt counts
            postponed += run
    moved = set(postponed)
    return replace(
        outcome, failed=[m for m in outcome.failed if m not in moved], postponed=postponed
    )


def retry_instead_of_postponing(messages: list[Message], outcome: Outcome) -> Outcome:
    """For part of a split batch, since only the retries keep the later parts behind it."""
    for history in map(history_of, outcome.postponed):
        history.verdict = "deferred"
    unsent = {*outcome.failed, *outcome.postponed}
    return replace(outcome, failed=list(filter(unsent.__contains__, messages)), postponed=[])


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
