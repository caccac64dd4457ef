"""Reads events from a file or a pipe, one at a time, and parses no number.

`source` turns the stream into text, and a `Cursor` finds where each value ends. `values` makes an
event of each value, and `items` of each item of an array. msgspec alone decides what is JSON.
"""

from collections.abc import Iterator
from typing import BinaryIO, Literal

from ..._core.settings import MIB
from .cursor import LONGEST, Cursor, TooLong
from .event import Event, Numbering, Place, Unreadable
from .flaws import is_json
from .items import ItemReader
from .keys import key_of
from .source import read_text
from .values import ValueReader

__all__ = ["Event", "Events", "Layout", "Place", "key_of"]

Layout = Literal["lines", "array"]


class Events:
    """Chooses the reader for an input. Iterate it once; it waits for no more than it must."""

    def __init__(
        self,
        stream: BinaryIO,
        layout: Layout | None = None,
        *,
        items_field: str | None = None,
        skip_bad: bool = False,
    ) -> None:
        self._cursor = Cursor(read_text(stream))
        self._layout = layout
        self._items_field = items_field
        self._skip_bad = skip_bad
        self.numbering = Numbering()

    def __iter__(self) -> Iterator[Event]:
        try:
            yield from self._choose_reader()
        except TooLong:
            place = self.numbering.next(self._cursor.marked_line)
            fault = (
                f"{self.numbering.name(place)} is longer than {LONGEST // MIB} MiB, or lacks a "
                "closing bracket; split it, or pass --items FIELD if it wraps an array of events"
            )
            yield Event(place, fault=fault, is_fatal=True)
        except Unreadable as error:
            place = self.numbering.next(self._cursor.marked_line)
            fault = f"reading stopped at line {place.line}: {error}"
            yield Event(place, fault=fault, is_fatal=True)

    def _choose_reader(self) -> Iterator[Event]:
        cursor, numbering = self._cursor, self.numbering
        if self._items_field is not None:
            return ItemReader(cursor, numbering).read_wrappers(self._items_field)
        if self._layout == "array":
            return ItemReader(cursor, numbering).read_arrays(allow_several=True)
        if self._layout is None and self._begins_one_array():
            return ItemReader(cursor, numbering).read_arrays(allow_several=False)
        refuse_csv = self._layout is None
        return ValueReader(cursor, numbering, skip_bad=self._skip_bad, refuse_csv=refuse_csv).read()

    def _begins_one_array(self) -> bool:
        """A line that is a whole array may be the first of many. Only the next line can tell."""
        cursor = self._cursor
        is_array = cursor.peek() == "["
        cursor.restore_gap()
        if is_array:
            cursor.mark()
            first_line = cursor.take_line(limit=MIB)
            is_array = len(first_line) >= MIB or not is_json(first_line) or not cursor.peek()
            cursor.rewind()
            cursor.release()
        return is_array
