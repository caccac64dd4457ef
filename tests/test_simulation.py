"""A few seeds of the simulation. `scripts/campaign.py --simulate` runs thousands."""

import pytest

from batchsender import QueueMessageSender
from campaign.simulation import simulate

SEEDS = range(1, 61)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_mixture_of_faults_breaks_no_promise(seed):
    assert simulate(seed).faults == []


def test_a_seed_repeats_exactly():
    assert simulate(7) == simulate(7)


@pytest.mark.parametrize(
    ("ignored", "fault"),
    [("ordered", "out of order"), ("max_messages_per_second", "passed max_messages_per_second")],
)
def test_it_notices_a_sender_that_ignores_an_option(monkeypatch, ignored, fault):
    def add_without_it(*args, **options):
        options.pop(ignored, None)
        add(*args, **options)

    add = QueueMessageSender.add_message_handler
    monkeypatch.setattr(QueueMessageSender, "add_message_handler", add_without_it)
    assert any(fault in each for seed in SEEDS for each in simulate(seed).faults)
