"""Finds where JSON values end, by their brackets and quotes, in text that comes in pieces."""

import re
from collections.abc import Iterator
from functools import lru_cache

from ..._core.settings import MIB
from .flaws import SPACE, STRING, could_go_on

LONGEST = 16 * MIB  # The most characters that are held for one value.
_DEEPEST = 100_000  # This is far more nesting than msgspec accepts.
_WIDEST_GAP = 1000

_SPACES = re.compile(f"[{SPACE}]*+")
_SPACES_IN_LINE = re.compile(f"(?:(?!\n)[{SPACE}])*+")
_WORD = re.compile(rf'[^{SPACE}"\[\]{{}},:]*+')
_RUN_TOGETHER = re.compile(r"\}[ \t]*+(?![^{])")  # The next object may be in the next piece.
_INSIDE_STRING = re.compile(r'(?:[^"\\\n]++|\\.)*+')


class TooLong(Exception):
    """More than `LONGEST` characters have passed since the mark."""


class Unclosed(Exception):
    """The value has a quote or a bracket that nothing can close any more."""


def indent_of(line: str) -> int:
    blanks = line[: len(line) - len(line.lstrip(SPACE))]
    return blanks.count(" ") + blanks.count("\t")


@lru_cache(maxsize=16)
def _passable(margin: int | None) -> re.Pattern[str]:
    """Matches up to a bracket, or up to a line that is not indented beyond the margin.

    For speed it also passes over whole objects and arrays, up to two levels deep.
    """
    newline = "\n" if margin is None else f"\n[ \t]{{{margin + 1}}}"
    flat = rf'[^"\[\]{{}}\n]++|{STRING}|{newline}'
    pattern = f"(?:{flat})*+"
    for _ in range(2):
        pattern = rf"(?:{flat}|[\[{{]{pattern}[\]}}])*+"
    return re.compile(pattern)


class Cursor:
    """Owns the position in the text, and holds what has passed since `mark()`."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces = pieces
        self._text = ""  # The current piece.
        self._at = 0
        self._line = 1  # The line at `_counted_to`.
        self._counted_to = 0
        self._mark: int | None = None  # Where the held part of the current piece begins.
        self._marked_line = 1
        self._held: list[str] = []  # The held parts of earlier pieces.
        self._held_size = 0
        self._value_start = (0, 0)  # The held part where the last value began, and the offset.
        #: The blanks that the last `peek()` passed on the line where it stopped.
        self.gap = ""
        #: The last line inside a value on which a bracket opened at the margin.
        self.last_opening_line = 0

    @property
    def line(self) -> int:
        self._line += self._text.count("\n", self._counted_to, self._at)
        self._counted_to = self._at
        return self._line

    @property
    def marked_line(self) -> int:
        """The line of the mark, or the current line if there is no mark."""
        return self.line if self._mark is None else self._marked_line

    def mark(self) -> None:
        self.release()
        self._mark = self._at
        self._marked_line = self.line

    def release(self) -> None:
        self._mark = None
        self._held.clear()
        self._held_size = 0

    def held(self) -> str:
        """The text from the mark to here."""
        return self._held_from(0, 0)

    def _held_from(self, part: int, offset: int) -> str:
        text = "".join([*self._held[part:], self._text[self._mark : self._at]])[offset:]
        if len(text) > LONGEST:
            raise TooLong
        return text

    def rewind(self) -> None:
        """Go back to the mark."""
        assert self._mark is not None
        if self._held:
            self._text = "".join([*self._held, self._text])
        self._at = self._counted_to = self._mark
        self._line = self._marked_line
        self.mark()

    def restore_gap(self) -> None:
        """Go back over the blanks before the character that `peek()` has just found."""
        self._line = self.line
        if self._at < len(self.gap):  # It began in an earlier piece.
            self._text = self.gap + self._text[self._at :]
            self._at = len(self.gap)
        self._at = self._counted_to = self._at - len(self.gap)

    def peek(self, *, within_line: bool = False) -> str:
        """Pass over blanks, and return the next character, or "" at the end of the input."""
        blanks = _SPACES_IN_LINE if within_line else _SPACES
        self.gap = ""
        while self._at < len(self._text) or self._read():
            if (character := self._text[self._at]) not in SPACE:
                return character
            start = self._at
            character = self._pass(blanks)
            self.gap = (self.gap + self._text[start : self._at]).rpartition("\n")[2][:_WIDEST_GAP]
            if character:
                return character
        return ""

    def step(self, count: int = 1) -> None:
        """Pass the character that `peek()` found, or that many of those that `rewind()` did."""
        self._at += count

    def whole_lines(self) -> Iterator[str]:
        """Each line is passed only when the next is asked for. Objects run together may end it."""
        has_lines = False
        self._line = self.line  # From here on, no text is searched again to count its lines.
        while True:
            text = self._text
            while (end := text.find("\n", self._at)) >= 0:
                yield (line := text[self._at : end])
                has_lines = has_lines or line != ""
                self._line += 1
                self._at = self._counted_to = end + 1
            # The search for objects that run together would slow down long JSON lines.
            if not self._complete_line(search_after=MIB if has_lines else 0):
                return

    def _complete_line(self, search_after: int) -> bool:
        """Read on to the line's end, unless it may have an event that should not wait for that."""
        self.mark()
        end = -1
        while end < 0:
            if self._held_size >= search_after and _RUN_TOGETHER.search(self._text, self._at):
                break
            self._at = self._counted_to = len(self._text)
            if not self._read():
                break
            end = self._text.find("\n")
        is_complete = end >= 0 and self._held_size + end <= LONGEST
        self.rewind()
        self.release()
        return is_complete

    def take_line(self, limit: int = 2 * LONGEST) -> str:
        """The rest of the line with its newline, or at least `limit` characters of it."""
        parts = []
        while limit > 0 and (self._at < len(self._text) or self._read()):
            end = self._text.find("\n", self._at) + 1 or len(self._text)
            parts.append(self._text[self._at : end])
            limit -= end - self._at
            self._at = end
            if parts[-1].endswith("\n"):
                break
        return "".join(parts)

    def take_value(self, margin: int | None = None) -> str:
        """The text of the value that `peek()` found, which may still not be JSON. It needs a mark.

        With a margin, each line that is indented no further must be able to continue the value.
        Otherwise one line that is cut short would swallow all that follow it.
        """
        assert self._mark is not None
        self._value_start = (len(self._held), self._at - self._mark)
        self.pass_value(margin)
        return self._held_from(*self._value_start)

    def pass_value(self, margin: int | None = None) -> None:
        """Like `take_value`, but with no mark it holds nothing, so the value may be of any size."""
        character = self._text[self._at : self._at + 1]
        if character == '"':
            self._pass_string()
        elif character in ("{", "["):
            self._pass_brackets(margin)
        else:
            while not self._pass(_WORD) and self._read():
                pass

    def _pass_string(self) -> None:
        self._at += 1
        while (stop := self._pass(_INSIDE_STRING)) != '"':
            if self._text.find("\n", self._at, self._at + 2) >= 0:
                raise Unclosed
            self._at = len(self._text)
            if not self._read():
                raise Unclosed
            if stop == "\\" and self._text[0] != "\n":
                self._at = 1  # The last piece ended in the middle of an escape.
        self._at += 1

    def _pass_brackets(self, margin: int | None) -> None:
        passable = _passable(margin)
        last = self._text[self._at]  # The last character that is not blank.
        opened = [last]
        self._at += 1
        is_first_break = True
        while opened:
            start = self._at
            stop = self._pass(passable)
            last = self._text[start : self._at].rstrip(SPACE)[-1:] or last
            if not stop:
                if not self._read():
                    raise Unclosed
            elif stop == "\n":
                # A line that is beyond repair is reported before a pipe sends the next one.
                if is_first_break and not could_go_on(self._held_from(*self._value_start)):
                    raise Unclosed
                is_first_break = False
                self._begin_line(last, opened[-1], margin or 0)
            elif stop == '"':
                self._pass_string()
                last = stop
            else:
                self._at += 1
                last = stop
                if stop in "]}":
                    opened.pop()
                elif len(opened) < _DEEPEST:
                    opened.append(stop)
                else:
                    raise Unclosed

    def _begin_line(self, last: str, container: str, margin: int) -> None:
        """Move to the next line's first character, and check that it may come after `last`."""
        first = self.peek()
        if not first or indent_of(self.gap) > margin or first in ",:]}":
            return
        needs_key = container == "{" and last != ":"
        if last not in "{[,:" or (needs_key and first != '"'):
            raise Unclosed
        if first in "{[":
            self.last_opening_line = self.line

    def _pass(self, pattern: re.Pattern[str]) -> str:
        """Return the character at which the pattern stops, or "" at the end of the piece."""
        passed = pattern.match(self._text, self._at)
        assert passed is not None
        self._at = passed.end()
        return self._text[self._at : self._at + 1]

    def _read(self) -> bool:
        """Replace the piece, all of which has passed, with the next. False if there is none."""
        if self._mark is not None and self._held_size + self._at - self._mark > LONGEST:
            raise TooLong
        if not (piece := next(self._pieces, "")):
            return False
        if self._mark is not None:
            self._held.append(self._text[self._mark :])
            self._held_size += self._at - self._mark
            self._mark = 0
        self._line = self.line
        self._text = piece
        self._at = self._counted_to = 0
        return True
