"""Reads JSON Lines or one JSON array, a value at a time, and parses no number."""

import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import BinaryIO, Literal, NamedTuple

import msgspec

from .._core.errors import InvalidMessage
from .._core.settings import MIB

LONGEST = 16 * MIB  # characters in one event
PIECE = MIB  # of a line, read at once

Layout = Literal["lines", "array"]

_SPACE = " \t\n\ufeff\x1a"  # with the BOM of a file that was appended, and the end mark of DOS
_STRING = r'"(?:[^"\\]++|\\.)*+"'
# Each passes over all that can end neither a nested value nor an item.
_UP_TO_A_BRACKET = re.compile(rf'(?:[^"\[\]{{}}]++|{_STRING})*+').match
_UP_TO_A_COMMA = re.compile(rf'(?:[^"\[\]{{}},]++|{_STRING})*+').match
_NON_NUMBER = re.compile(r"\b(NaN|Infinity)\b")  # which Python's own json module writes
_TOO_LONG = f"is longer than {LONGEST // MIB} MiB"

_skim = msgspec.json.Decoder(msgspec.Raw).decode
_fields_of = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Event(NamedTuple):
    number: int  # of its line, or of its item in an array, from 1
    body: bytes
    fault: str | None = None  # a whole sentence, in place of the body
    is_fatal: bool = False  # nothing after it can be read


class Events:
    """Iterate it once. It waits for no more of the stream than it must."""

    def __init__(self, stream: BinaryIO, layout: Layout | None = None) -> None:
        self._text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
        self._pieces: Iterator[str] = iter(partial(self._text.readline, PIECE), "")
        self._layout = layout

    @property
    def unit(self) -> str:
        """What an event's `number` counts."""
        return "item" if self._layout == "array" else "line"

    def __iter__(self) -> Iterator[Event]:
        blank_lines, first = self._skip_blanks()
        ahead = [first]
        if self._layout is None and first.lstrip(_SPACE).startswith("["):
            self._layout = "array"
            if _is_json(first):  # one array, or the first of many: only the next line can tell
                gap, second = self._skip_blanks()
                ahead += ["\n"] * gap + [second]
                self._layout = "lines" if second else "array"
        pieces = chain(ahead, self._pieces)
        read = _items if self._layout == "array" else _lines
        return read(pieces, blank_lines + 1) if first else iter(())

    def _skip_blanks(self) -> tuple[int, str]:
        lines = 0
        for piece in self._pieces:
            if piece.strip(_SPACE):
                return lines, piece
            lines += piece.endswith("\n")
        return lines, ""


def _lines(pieces: Iterator[str], first_line: int) -> Iterator[Event]:
    for number, line in enumerate(pieces, first_line):
        while not line.endswith("\n") and (piece := next(pieces, "")):
            line += piece
            if len(line) > LONGEST:
                yield Event(number, b"", f"line {number} {_TOO_LONG}; split it", is_fatal=True)
                return
        if line := line.strip(_SPACE):
            yield _event(number, line, f"line {number}", "put one JSON value on each line")


def _items(pieces: Iterator[str], line: int) -> Iterator[Event]:
    """Finds where each item ends by its brackets and quotes, and leaves the rest to `_event`."""
    number, depth, text = 1, 0, next(pieces).lstrip(_SPACE)
    start = position = 1

    def fatal(fault: str) -> Event:
        return Event(number, b"", fault, is_fatal=True)

    if not text.startswith("["):
        yield fatal(f"line {line} does not begin an array; for JSON Lines, pass --format lines")
        return
    while True:
        passed = (_UP_TO_A_BRACKET if depth else _UP_TO_A_COMMA)(text, position)
        assert passed is not None
        mark, position = text[passed.end() : passed.end() + 1], passed.end()
        if mark in ("", '"'):  # the text runs out, perhaps within a string
            is_broken = len(text) - start > LONGEST or (mark and text.endswith("\n"))
            if not is_broken and (piece := next(pieces, "")):
                text, start, position = text[start:] + piece, 0, position - start
                text += _the_next_few(pieces, len(text))
                continue
            where = _place(number, text[start:], line)
            if len(text) - start > LONGEST:
                yield fatal(f"{where} {_TOO_LONG}, or lacks a closing bracket")
            else:
                yield fatal(f"{where} is cut short; a closing quote or bracket is missing")
            return
        position += 1
        if mark in "[{" or depth:
            depth += 1 if mark in "[{" else -1
            continue
        item, start = text[start : position - 1], position
        if (value := item.strip(_SPACE)) or mark == ",":
            where = _place(number, item, line)
            event = _event(number, value, where, "correct it, or the comma after it")
            # After a stray bracket or quote, what looks like an item may be part of one.
            yield event._replace(is_fatal=True) if event.fault else event
            if event.fault:
                return
            number += 1
        line += item.count("\n")
        if mark != ",":
            break
    if mark != "]":
        yield fatal(f"line {line} has a '}}' that closes nothing; remove it")
        return
    for piece in chain([text[position:]], pieces):
        if piece.strip(_SPACE):
            yield fatal(f"line {line} follows the array's end; for JSON Lines, pass --format lines")
            return
        line += piece.count("\n")


def _the_next_few(pieces: Iterator[str], held: int) -> str:
    """Within a long item, read ahead, so that it is not copied again for each of its lines."""
    ahead, wanted = [], held // 4 if held > 16_384 else 0
    while wanted > 0 and (piece := next(pieces, "")):
        ahead.append(piece)
        wanted -= len(piece)
    return "".join(ahead)


def _place(number: int, item: str, line: int) -> str:
    line += item.count("\n", 0, len(item) - len(item.lstrip(_SPACE)))
    return f"item {number}, on line {line},"


def _event(number: int, text: str, where: str, remedy: str) -> Event:
    try:
        body = text.encode()
        _skim(body)
    except UnicodeEncodeError:
        return Event(number, b"", f"{where} is not UTF-8; save the file as UTF-8")
    except RecursionError:
        return Event(number, b"", f"{where} is nested too deeply; flatten it")
    except msgspec.DecodeError as error:
        cause = str(error).removeprefix("JSON is malformed: ")
        if "\0" in text:
            cause, remedy = "it has NUL bytes, as UTF-16 does", "save the file as UTF-8"
        elif _NON_NUMBER.search(re.sub(f"{_STRING}?", "", text)):
            cause, remedy = "it has NaN or Infinity", "write null instead"
        return Event(number, b"", f"{where} is not JSON: {cause}; {remedy}")
    return Event(number, msgspec.json.format(body, indent=-1) if "\n" in text else body)


def _is_json(text: str) -> bool:
    return _event(0, text.strip(_SPACE), "", "").fault is None


def key_of(body: bytes, field: str) -> str:
    """That field's text, or its number as written. `a.b` reaches into an object."""
    value, rest = body, field
    while rest:
        fields = _fields_of(value) if value.startswith(b"{") else {}
        name, _, rest = (rest, "", "") if rest in fields else rest.partition(".")
        if name not in fields:
            raise InvalidMessage(f"it has no field {field!r}, which --key asks for")
        value = bytes(fields[name])
    if value.startswith((b"{", b"[", b"null")):
        raise InvalidMessage(f"its field {field!r} is no key; --key needs text or a number")
    return msgspec.json.decode(value, type=str) if value.startswith(b'"') else value.decode()
