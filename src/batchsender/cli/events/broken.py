"""Decides how many lines a broken value takes, so that no part of it is read as an event.

Brackets cannot tell, since they may be what is broken, so indentation does. The margin is the
indentation of whole values. A line that is indented further belongs to the broken value.
"""

import re
from collections.abc import Iterator

from .cursor import indent_of
from .flaws import SPACE, STRING, without_strings

_FIELD = re.compile(rf"{STRING}\s*:|[,:]")
_LEADS_ON = (",", ":", "{", "[")


def count_broken_lines(lines: Iterator[str], margin: int, closed_on: int) -> int | None:
    """None if its inner lines stand at the margin, where they look like the values after it.

    `closed_on` is the count of lines after which its brackets balanced, or 0 if they did not.
    """
    line = next(lines)
    first = line.strip(SPACE)
    depth = _depth_change(first)
    if (
        depth <= 0
        and closed_on <= 1
        and indent_of(line) <= margin
        and not first.endswith(_LEADS_ON)
    ):
        return 1
    count = 1
    is_indented = indent_of(line) > margin
    for number, line in enumerate(lines, 2):
        if not (text := line.strip(SPACE)):
            continue
        if indent_of(line) > margin:
            is_indented = True
        elif number < closed_on:
            pass
        elif number == closed_on or text[0] in "]}":
            return None if text.endswith(_LEADS_ON) else number
        elif is_indented:
            if text[0] in "{[":
                break
        elif depth > 0 and _is_inner_line(text, first):
            closes_it = depth + _depth_change(text) <= 0 and text[-1] in "]}"
            return number if closes_it else None
        else:
            break
        count = number
    return count


def _is_inner_line(text: str, first: str) -> bool:
    """Whether it is a field of an object or an item of an array, though it is not indented."""
    if first == "[" or (first == "{" and text[0] not in "{[" and '"' in text):
        return True
    return _FIELD.match(text) is not None or (_depth_change(text) == 0 and text.endswith(","))


def _depth_change(line: str) -> int:
    bare = without_strings(line)
    return bare.count("{") + bare.count("[") - bare.count("}") - bare.count("]")
