"""What the readers give, and how its place in the input is named."""

from typing import Literal

import msgspec


class Place(msgspec.Struct, frozen=True, order=True, gc=False):
    """Where an event stands in the input. Each number counts from 1."""

    item: int
    line: int
    last_line: int


class Event(msgspec.Struct, frozen=True, gc=False):
    """One JSON value as it was written, or the reason why there is none."""

    place: Place
    body: bytes = b""
    fault: str | None = None  # A whole sentence, in place of the body.
    is_fatal: bool = False  # Nothing after it can be read.


class Unreadable(Exception):
    """The stream gives no more text, though it has not reached its proper end."""


class Numbering:
    """Owns the count of events, and the unit that tells the user which one is meant."""

    def __init__(self) -> None:
        self.count = 0
        # The readers switch to items in an array, and once two values share a line.
        self.unit: Literal["line", "item"] = "line"

    def next(self, line: int, last_line: int = 0) -> Place:
        self.count += 1
        return Place(self.count, line, last_line or line)

    def name(self, place: Place) -> str:
        """The subject of a sentence about that event."""
        if place.last_line == place.line:
            lines = f"line {place.line}"
            return lines if self.unit == "line" else f"item {place.item}, on {lines},"
        lines = f"from line {place.line} to line {place.last_line}"
        return f"the value {lines}" if self.unit == "line" else f"item {place.item}, {lines},"
