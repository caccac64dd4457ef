"""Compares what was published with what the workers ran, and with what the queue still holds."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from .program import BAD_KINDS


@dataclass
class History:
    """All that was seen of one queue. A message is known by its number."""

    offered: dict[int, str] = field(default_factory=dict)  # the kind of each
    accepted: set[int] = field(default_factory=set)  # The queue confirmed these.
    began: Counter = field(default_factory=Counter)
    done: Counter = field(default_factory=Counter)  # successful runs
    running: dict[object, Counter] = field(default_factory=lambda: defaultdict(Counter))
    overlaps: list[int] = field(default_factory=list)
    faults: int = 0
    crashes: int = 0  # workers that ended unasked
    hangs: int = 0  # No worker took a message, or one did not stop when asked.
    # These are read from the queue after the workers have stopped.
    waiting: int = 0  # pending or in progress, by the queue's own count
    left: set[int] = field(default_factory=set)  # those of them that could be leased
    set_aside: dict[int, str] = field(default_factory=dict)  # the last error of each

    def hear(self, process, event, number):
        """Each process's events must come in their order."""
        running = self.running[process]
        match event:
            case "began":
                if running[number]:
                    self.overlaps.append(number)
                running[number] += 1
                self.began[number] += 1
            case "ended":
                running[number] -= 1
            case "done":
                self.done[number] += 1

    def findings(self):
        """The numbers of the messages that break each promise."""
        bad = {number for number, kind in self.offered.items() if kind in BAD_KINDS}
        return {
            "lost": self.accepted - self.done.keys() - self.set_aside.keys() - self.left,
            "stuck": self.left,
            "wrongly_set_aside": self.set_aside.keys() - bad,
            "not_set_aside": (bad & self.accepted) - self.set_aside.keys(),
            "twice_at_once": set(self.overlaps),
        }


class Audit(NamedTuple):
    faults: int
    accepted: int
    handled: int  # of those accepted
    repeated: int  # further successful runs
    set_aside: int
    lost: int
    stuck: int
    wrongly_set_aside: int
    not_set_aside: int  # of the bad ones
    twice_at_once: int  # in one process
    crashes: int
    hangs: int

    @property
    def failures(self):
        names = self._fields[self._fields.index("lost") :]
        return {name: count for name in names if (count := getattr(self, name))}


def audit(history):
    counts = {name: len(numbers) for name, numbers in history.findings().items()}
    counts["stuck"] = max(counts["stuck"], history.waiting)
    return Audit(
        faults=history.faults,
        accepted=len(history.accepted),
        handled=len(history.accepted & history.done.keys()),
        repeated=history.done.total() - len(history.done),
        set_aside=len(history.set_aside),
        crashes=history.crashes,
        hangs=history.hangs,
        **counts,
    )


def examples(history):
    """A few messages for each broken promise, to look for in the logs."""
    for name, numbers in history.findings().items():
        for number in sorted(numbers)[:3]:
            error = f": {history.set_aside[number]}" if number in history.set_aside else ""
            about = f"{history.offered[number]}, run {history.began[number]} time(s)"
            yield f"{name.replace('_', ' ')}: message {number} ({about}){error}"
