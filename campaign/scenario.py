"""Draws a mixture of faults, settings and load from a seed."""

import random
from dataclasses import dataclass
from functools import partial

from batchsender import BatchRefused, BatchTooLarge, DestinationError, RetryPolicy, SenderSettings
from tests.support.simulated_destination import HANG, Link, Outage

#: The faults end after this many seconds.
FAULTY_SECONDS = 40

ERRORS = [ValueError, ConnectionError, TimeoutError, BatchRefused, BatchTooLarge]
DESTINATION_ERRORS = [
    DestinationError,
    partial(DestinationError, certain=False),
    partial(DestinationError, retry_after=0.7),
]


@dataclass
class Target:
    """One destination, with its channels and the traffic that they get."""

    channels: list
    #: The arguments of its SimulatedDestination.
    faults: dict
    options: dict
    ordered: bool
    ordering: str
    bad_share: float
    backlog: int
    per_second: float

    @property
    def is_healthy(self):
        return not self.bad_share and self.faults.keys() <= {"latency", "noise"}


@dataclass
class Scenario:
    settings: SenderSettings
    targets: list


def draw(seed):
    dice = random.Random(seed)
    settings = SenderSettings(
        max_concurrency=dice.choice([1, 2, 4, 8, 8, 8, 32]),
        requests_per_worker=dice.choice([1, 10, 100, 500, 500]),
        linger=dice.choice([0, 0, 0, 0.2]),
        handler_timeout=dice.choice([2, 5]),
        retry=_draw_policy(dice),
    )
    count = dice.choice([1, 1, 2, 3])
    return Scenario(settings, [_draw_target(dice, f"d{n}", settings) for n in range(count)])


def _draw_policy(dice):
    return RetryPolicy(
        stuck_after=dice.choice([10, 300]), max_attempts=dice.choice([None] * 7 + [4])
    )


def _draw_target(dice, name, settings):
    channels = [f"{name}-{number}" for number in range(dice.choice([1, 1, 3, 12]))]
    faults = {"latency": dice.choice([0.002, 0.02]), "noise": dice.choice([0, 0.5])}
    bad_share = 0
    if dice.random() < 0.45:
        bad_share = dice.choice([0.001, 0.01, 0.05])
        faults["on_bad"] = dice.choice([*ERRORS, "named"])
        if dice.random() < 0.1:
            bad_share, faults["on_bad"] = 0.002, HANG
    if dice.random() < 0.35:
        faults["flakiness"] = dice.uniform(0.25, 0.6)
        faults["on_flake"] = dice.choice(ERRORS + DESTINATION_ERRORS)
    if dice.random() < 0.45:
        faults["outages"] = [_draw_outage(dice, channels) for _ in range(dice.choice([1, 1, 4]))]
    full_batch_seconds = settings.handler_timeout * dice.choice([0.5, 2, 6])
    match dice.randrange(10):
        case 0:
            faults["per_message"] = full_batch_seconds / 500
        case 1:
            faults["link"] = Link(8 * 500 / full_batch_seconds)
        case 2:
            faults["knee"] = dice.choice([2, 3])
        case 3:
            faults["largest_batch"] = dice.choice([7, 100])
    return Target(
        channels,
        faults,
        _draw_options(dice),
        ordered=dice.random() < 0.3,
        ordering=dice.choice(["kept", "kept", "one_per_key", "resend_after_failure"]),
        bad_share=bad_share,
        backlog=dice.choice([0, 0, 50, 1500]),
        per_second=dice.choice([0.5, 5, 25]),
    )


def _draw_outage(dice, channels):
    start = dice.uniform(0, FAULTY_SECONDS)
    error = dice.choice([*ERRORS, *DESTINATION_ERRORS, HANG, HANG])
    some = frozenset(dice.sample(channels, len(channels) // 2)) or None
    return Outage(start, start + dice.choice([0.3, 3, 30]), error, dice.choice([None, some]))


def _draw_options(dice):
    choices = {
        "max_concurrency": [1, 3],
        "requests_per_worker": [30, 2000],
        "handler_timeout": [3],
        "max_calls_per_second": [40],
        "max_messages_per_second": [300],
    }
    return {name: dice.choice(values) for name, values in choices.items() if dice.random() < 0.15}
