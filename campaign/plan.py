"""The faults that a seed stands for."""

import random
from typing import NamedTuple

KINDS = (
    "kill RabbitMQ",
    "cut RabbitMQ",
    "stall RabbitMQ",
    "memory alarm",
    "cut Kinesis",
    "stall Kinesis",
    "kill producer",
)
# What may strike during a fault that lasts. A producer that dies in an outage has most to lose.
MEANWHILE = {
    "kill RabbitMQ": (None, "kill producer"),
    "stall RabbitMQ": (None, None, "kill producer", "kill RabbitMQ"),
    "memory alarm": (None, None, "kill producer", "cut RabbitMQ"),
    "stall Kinesis": (None, None, "kill producer", "cut Kinesis"),
}


class Fault(NamedTuple):
    kind: str
    calm: float  # seconds before it
    seconds: float  # that it lasts at least
    meanwhile: str | None = None

    def __str__(self):
        return f"{self.kind} + {self.meanwhile}" if self.meanwhile else self.kind


def plan(seed, count, kinds=KINDS, during=MEANWHILE):
    """Every kind comes once before any comes again."""
    chance, faults = random.Random(seed), []
    while len(faults) < count:
        for kind in chance.sample(kinds, len(kinds)):
            seconds = chance.uniform(0.5, 3) if kind in during else 0
            meanwhile = chance.choice(during.get(kind, [None]))
            faults.append(Fault(kind, chance.uniform(0.2, 1), seconds, meanwhile))
    return faults[:count]
