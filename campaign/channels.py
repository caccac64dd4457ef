"""The channels of a campaign, and the numbered messages that flow through them."""

from typing import NamedTuple

BODY_BYTES = 200
KEYS = 20


class Channel(NamedTuple):
    name: str  # of its queue or stream too
    queue_type: str | None = None  # None for Kinesis
    ordered: bool = False
    aggregate: bool = False

    def body(self, number):
        return f"{number} for {self.name} ".encode().ljust(BODY_BYTES, b".")

    def key(self, number):
        """Order is promised within a key. With none, a plain Kinesis record shows its id."""
        return f"key-{number % KEYS}" if self.aggregate else None


CHANNELS = (
    Channel("classic", "classic"),
    Channel("classic-ordered", "classic", ordered=True),
    Channel("quorum", "quorum"),
    Channel("quorum-ordered", "quorum", ordered=True),
    Channel("kinesis"),
    Channel("kinesis-aggregated", ordered=True, aggregate=True),
)
