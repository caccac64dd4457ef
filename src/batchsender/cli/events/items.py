"""Reads the items of arrays, bare or inside wrappers, and never holds a whole array."""

from collections.abc import Generator, Iterator

import msgspec

from .cursor import Cursor, Unclosed
from .event import Event, Numbering, Place
from .flaws import body_of, find_flaw, is_json

_MOST_FIELDS_LISTED = 30
_LONGEST_NAME_LISTED = 80
_CUT_SHORT = "is cut short; a closing quote or bracket is missing"


class _Broken(Exception):
    """After a stray bracket or quote, what looks like an item may be part of one."""

    def __init__(self, complaint: str, *, is_item: bool = False) -> None:
        self.complaint = complaint
        self.is_item = is_item


class ItemReader:
    """Makes an event of each item, once the comma or bracket after it has come."""

    def __init__(self, cursor: Cursor, numbering: Numbering) -> None:
        self._cursor = cursor
        self._numbering = numbering
        numbering.unit = "item"

    def read_arrays(self, *, allow_several: bool) -> Iterator[Event]:
        cursor = self._cursor
        try:
            while first := cursor.peek():
                if first != "[":
                    raise _Broken("does not begin an array; for JSON Lines, pass --format lines")
                yield from self._read_array()
                if not allow_several and cursor.peek():
                    raise _Broken(
                        "follows the array's end; pass --format array to send the items of "
                        "several arrays, or --format lines to send each value whole"
                    )
        except _Broken as error:
            yield self._fatal(error)

    def read_wrappers(self, field: str) -> Iterator[Event]:
        cursor = self._cursor
        try:
            while first := cursor.peek():
                line = cursor.line
                if first != "{":
                    raise _Broken(self._why_no_object(field))
                if complaint := (yield from self._read_object(field, "")):
                    # It is no item, so it takes no number from those after it.
                    place = Place(self._numbering.count, line, cursor.line)
                    yield Event(place, fault=f"the object on line {line} {complaint}")
        except _Broken as error:
            yield self._fatal(error)

    def _read_object(self, field: str, prefix: str) -> Generator[Event, None, str | None]:
        """Yield the items at that path, and return a complaint if it leads to no array."""
        cursor = self._cursor
        names: list[str] = []
        has_array = False
        complaint = None
        cursor.step()
        while cursor.peek() != "}":
            path = prefix + self._take_name()
            if len(names) <= _MOST_FIELDS_LISTED:
                names.append(repr(path[:_LONGEST_NAME_LISTED]))
            first = cursor.peek()
            if path == field and first == "[":
                yield from self._read_array()
                has_array = True
            elif field.startswith(f"{path}.") and first == "{":
                complaint = yield from self._read_object(field, f"{path}.")
                has_array = has_array or complaint is None
            else:
                self._pass_unsent_value()
                if path == field:
                    complaint = f"has no array in its field {field!r}, which --items needs"
            if self._expect(",}") == ",":
                cursor.step()
        cursor.step()
        if has_array:
            return None
        if len(names) > _MOST_FIELDS_LISTED:
            names[-1] = "and more"
        listing = f"its fields are {', '.join(names)}" if names else "it is empty"
        return complaint or f"has no field {field!r}, which --items asks for; {listing}"

    def _read_array(self) -> Iterator[Event]:
        cursor = self._cursor
        cursor.step()
        while cursor.peek() != "]":
            text = self._take(is_item=True)
            line, last_line = cursor.marked_line, cursor.line
            following = cursor.peek()
            if not following:
                raise _Broken(_CUT_SHORT, is_item=True)
            if not text:
                raise _Broken(f"is not JSON: a {following!r} stands in its place", is_item=True)
            body = body_of(text)
            flaw = find_flaw(text, line) if body is None else None
            if flaw and not flaw.is_whole:
                raise _Broken(flaw.complaint, is_item=True)
            if following not in ",]":
                raise _Broken("is not JSON: no comma or ']' follows it; correct it", is_item=True)
            cursor.release()
            place = self._numbering.next(line, last_line)
            fault = f"{self._numbering.name(place)} {flaw.complaint}" if flaw else None
            yield Event(place, body or b"", fault)
            if following == ",":
                cursor.step()
        cursor.step()

    def _why_no_object(self, field: str) -> str:
        self._cursor.mark()
        start = self._cursor.take_line(limit=1000).rstrip("\n")
        if start.startswith("[") or is_json(start):
            return f"is not an object, so it has no field {field!r}; leave out --items"
        return find_flaw(start, self._cursor.marked_line).complaint

    def _take_name(self) -> str:
        self._expect('"')
        text = self._take()
        if (body := body_of(text)) is None:
            raise _Broken(find_flaw(text, self._cursor.line).complaint)
        self._cursor.release()
        self._expect(":")
        self._cursor.step()
        return msgspec.json.decode(body, type=str)

    def _pass_unsent_value(self) -> None:
        """It is not held, since a misspelt --items makes it the whole array of events."""
        line = self._cursor.line
        try:
            self._cursor.pass_value()
        except Unclosed:
            raise _Broken(f"ends a value from line {line} that {_CUT_SHORT}") from None

    def _take(self, *, is_item: bool = False) -> str:
        self._cursor.mark()
        try:
            return self._cursor.take_value()
        except Unclosed:
            raise _Broken(_CUT_SHORT, is_item=is_item) from None

    def _expect(self, characters: str) -> str:
        if not (found := self._cursor.peek()):
            raise _Broken(_CUT_SHORT)
        if found not in characters:
            expected = " or ".join(map(repr, characters))
            raise _Broken(f"is not JSON: {expected} is missing; correct it")
        return found

    def _fatal(self, error: _Broken) -> Event:
        place = self._numbering.next(self._cursor.marked_line)
        subject = self._numbering.name(place) if error.is_item else f"line {place.line}"
        return Event(place, fault=f"{subject} {error.complaint}", is_fatal=True)
