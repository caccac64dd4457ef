"""Reads JSON values that follow one another: one on each line, indented, or run together."""

import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from .broken import count_broken_lines
from .cursor import Cursor, Unclosed, indent_of
from .event import Event, Numbering
from .flaws import NOT_JSON, SPACE, body_of, check_json, find_flaw, is_csv_row

_LONGEST_RUN = 1000  # A line with this many good values is not other text that begins like JSON.
_ENOUGH_TO_EXPLAIN = 1000  # Characters past the place where a value turned out to be broken.


class _Value(NamedTuple):
    text: str
    body: bytes | None  # None if the text is not JSON.
    line: int
    last_line: int


class ValueReader:
    """Makes an event of each value, once the text after it shows that it is not part of more."""

    def __init__(
        self, cursor: Cursor, numbering: Numbering, *, skip_bad: bool, refuse_csv: bool
    ) -> None:
        self._cursor = cursor
        self._numbering = numbering
        self._skip_bad = skip_bad
        self._refuse_csv = refuse_csv
        self._margin: int | None = None  # The least indentation of a good value so far.
        self._is_mid_line = False  # An earlier value ended on the current line.

    def read(self) -> Iterator[Event]:
        cursor = self._cursor
        while True:
            if not self._is_mid_line:
                yield from self._read_plain_lines()
            if not cursor.peek():
                return
            for event in self._read_run():
                yield event
                if event.is_fatal:
                    return
            cursor.release()

    def _read_plain_lines(self) -> Iterator[Event]:
        """The fast path, for as long as each line is one value."""
        for number, line in enumerate(self._cursor.whole_lines(), self._cursor.line):
            if text := line.strip(SPACE):
                try:
                    body = text.encode()
                    check_json(body)
                except NOT_JSON:
                    return
                if self._margin != 0 or line[0] in " \t":
                    if self._may_be_inner(indent := indent_of(line)):
                        return
                    self._note_margin(indent)
                yield Event(self._numbering.next(number), body)

    def _read_run(self) -> Iterator[Event]:
        """Read the values up to the end of a line, or up to where one object follows another.

        They stand or fall together, or a log line such as `404 not found` would give an event.
        """
        cursor = self._cursor
        indent = (self._margin or 0) if self._is_mid_line else indent_of(cursor.gap)
        margin = min(indent, self._margin or 0)
        cursor.mark()
        run: list[_Value] = []
        with suppress(Unclosed):
            while True:
                run.append(value := self._take_value(margin))
                following = cursor.peek(within_line=True)
                ends_line = following in ("\n", "")
                if value.text.startswith("{") and following == "{" and len(run) == 1:
                    break
                if value.body is None and not (ends_line and _is_whole(value)):
                    raise Unclosed
                if ends_line:
                    if self._is_fragment(value, indent):
                        raise Unclosed
                    break
                if not self._stands_apart(value, following):
                    raise Unclosed
                if len(run) == _LONGEST_RUN:
                    break
            self._note_margin(indent)
            self._is_mid_line = not ends_line
            if self._is_mid_line or len(run) > 1:
                self._numbering.unit = "item"
            yield from map(self._event, run)
            return
        closed_on = run[-1].last_line - cursor.marked_line + 1 if run else 0
        yield self._pass_broken_value(indent, margin, closed_on)

    def _take_value(self, margin: int) -> _Value:
        cursor = self._cursor
        line = cursor.line
        if line < cursor.last_opening_line:
            # A broken value ran over this line and later ones. To read them all again from each
            # would take quadratic time, and only the last can begin a whole value.
            raise Unclosed
        text = cursor.take_value(margin)
        return _Value(text, body_of(text), line, cursor.line)

    def _stands_apart(self, value: _Value, following: str) -> bool:
        """Tabs and commas separate the cells of a table, and never values."""
        if value.text[-1] in "]}" and following in "{[":
            return True
        return self._cursor.gap.startswith(" ") and following not in ",:]}"

    def _is_fragment(self, value: _Value, indent: int) -> bool:
        """Where indentation hints that a value has lost a line, the next line tells."""
        before, _, last_line = value.text.rpartition("\n")
        ends_further_in = (
            bool(before) and last_line.lstrip() in ("]", "}") and indent_of(last_line) > indent
        )
        if not ends_further_in and not self._may_be_inner(indent):
            return False
        cursor = self._cursor
        following = cursor.peek()
        goes_on = ends_further_in and indent_of(cursor.gap) > indent
        if following and (following in ",]}" or goes_on):
            return True
        cursor.release()
        cursor.restore_gap()
        return False

    def _may_be_inner(self, indent: int) -> bool:
        """The start of the value around it may be missing, as it is in the output of `tail`."""
        return self._skip_bad and indent > (self._margin or 0)

    def _event(self, value: _Value) -> Event:
        place = self._numbering.next(value.line, value.last_line)
        if value.body is not None:
            return Event(place, value.body)
        complaint = find_flaw(value.text, value.line).complaint
        return Event(place, fault=f"{self._numbering.name(place)} {complaint}")

    def _pass_broken_value(self, indent: int, margin: int, closed_on: int) -> Event:
        cursor = self._cursor
        line = cursor.marked_line
        if self._skip_bad:
            cursor.rewind()
            lines: Iterator[str] = iter(cursor.take_line, "")
        else:
            # With nothing to skip to, the error must not wait for a pipe's next line.
            cursor.take_line(limit=_ENOUGH_TO_EXPLAIN)
            lines = io.StringIO(cursor.held())
        count = count_broken_lines(chain([" " * indent + next(lines)], lines), margin, closed_on)
        text = "".join(islice(io.StringIO(cursor.held()), count))
        cursor.rewind()
        cursor.step(len(text))
        text = text.strip(SPACE)
        is_csv = self._skip_bad and self._begins_csv(text)
        place = self._numbering.next(line, line + text.count("\n"))
        fault = f"{self._numbering.name(place)} {find_flaw(text, line).complaint}"
        if self._skip_bad and count is None:
            fault += ". It cannot be skipped, since no indentation shows where it ends"
        elif self._skip_bad and self._is_mid_line:
            fault += f". The rest of line {place.last_line} is skipped with it"
        self._is_mid_line = False
        return Event(place, fault=fault, is_fatal=count is None or is_csv or not self._skip_bad)

    def _begins_csv(self, text: str) -> bool:
        """Two rows before any value are a table, and skipping each row would help nobody."""
        if not self._refuse_csv or self._margin is not None or not is_csv_row(text):
            return False
        self._cursor.mark()
        next_line = self._cursor.take_line()
        self._cursor.rewind()
        return is_csv_row(next_line)

    def _note_margin(self, indent: int) -> None:
        self._margin = indent if self._margin is None else min(indent, self._margin)


def _is_whole(value: _Value) -> bool:
    return find_flaw(value.text, value.line).is_whole
