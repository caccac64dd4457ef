"""Decides whether a text is one JSON value, and names the real cause when it is not."""

import re
from typing import NamedTuple

import msgspec

#: With the BOM of an appended file, the end mark of DOS, and the separator of `jq --seq`.
SPACE = " \t\n\ufeff\x1a\x1e"
STRING = r'"(?:[^"\\\n]++|\\.)*+"'

#: What `check_json(text.encode())` raises for a text that cannot be sent.
NOT_JSON = (msgspec.DecodeError, UnicodeEncodeError, RecursionError)
check_json = msgspec.json.Decoder(msgspec.Raw).decode

_ANY_STRING = re.compile(f"{STRING}?")  # It need not be closed.
_NON_NUMBER = re.compile(rf"{STRING}?|(-?\b(?:NaN|Infinity)\b)")  # Python's json writes these.
_LONE_SURROGATE = re.compile(
    r"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})|\\.", re.IGNORECASE
)
_BYTE = re.compile(r" \(byte (\d+)\)$")
_CSV_ROW = re.compile(
    r"""
    (?: "[^"]*+" | [^"{\[:,;\t]*+ ) [,;\t] (?![ ]) .+   # id,full name
    | "?[\w.-]++"? (?: [,;][ ] "?[\w.-]++"? )++         # id, name
    | sep=.                                             # the first line that Excel reads
    """,
    re.VERBOSE,
)
_TRUNCATED = "Input data was truncated"


class Flaw(NamedTuple):
    complaint: str  # The rest of a sentence whose subject is the value.
    is_whole: bool = False  # Its brackets and quotes are right, so what follows can be trusted.


def body_of(text: str) -> bytes | None:
    """The value as it is sent, on one line, or None if it is not JSON."""
    try:
        body = text.encode()
        check_json(body)
        return msgspec.json.format(body, indent=-1) if "\n" in text else body
    except NOT_JSON:
        return None


def is_json(text: str) -> bool:
    return body_of(text.strip(SPACE)) is not None


def could_go_on(text: str) -> bool:
    """Whether more lines could give this text the structure of JSON."""
    return len(text) == 1 or _structural_error(f"{text}\n") in (None, _TRUNCATED)


def is_csv_row(text: str) -> bool:
    row = text.strip(SPACE).partition("\n")[0]
    return not row.endswith(("}", "]")) and _CSV_ROW.fullmatch(row) is not None


def without_strings(text: str) -> str:
    return _ANY_STRING.sub('""', text)


def find_flaw(text: str, line: int) -> Flaw:
    """Explain why the text, which begins on that line, is not JSON. It quotes none of the text."""
    error = _structural_error(text)
    is_whole = error is None
    try:
        text.encode()
    except UnicodeEncodeError:
        return Flaw("is not UTF-8; save the file as UTF-8", is_whole)
    if "\0" in text:
        return Flaw(
            "is not JSON: it has NUL bytes, as UTF-16 or a damaged file does; save it as UTF-8"
        )
    if is_csv_row(text):
        return Flaw("is not JSON: it looks like CSV; convert the file to JSON Lines")
    if error is not None:
        return Flaw(_explain(error, text, line))
    if any(found[1] for found in _NON_NUMBER.finditer(text)):
        return Flaw("is not JSON: it has NaN or Infinity; write null instead", is_whole)
    if any(found[1] for found in _LONE_SURROGATE.finditer(text)):
        return Flaw(
            r"has a lone surrogate, an escape from \ud800 to \udfff that is half of a character; "
            "remove it, or restore its other half",
            is_whole,
        )
    return Flaw("is not JSON: it does not stand apart from the text around it; correct it")


def _explain(error: str, text: str, line: int) -> str:
    if error == "recursion":
        return "is nested too deeply; flatten it"
    if error == _TRUNCATED:
        return "is not JSON: it is cut short; a closing quote or bracket is missing"
    if not (position := _BYTE.search(error)):
        return f"is not JSON: {error}; correct it"
    body, offset = text.encode(), int(position[1])
    nearby = body[max(offset - 1, 0) : offset + 2]
    if b"'" in nearby:
        error = "it has single quotes, and JSON needs double quotes"
    elif b"//" in nearby or b"/*" in nearby or body.startswith(b"#"):
        error = "it has a comment"
    elif body.startswith(b"```"):
        error = "it is a Markdown code fence"
    elif error.startswith("trailing characters") and text.endswith(","):
        error = "a comma follows it, as only an array allows"
    if "\n" in text:
        line += body.count(b"\n", 0, offset)
        error = f"{_BYTE.sub('', error)} on line {line}"
    return f"is not JSON: {error}; correct it"


def _structural_error(text: str) -> str | None:
    """What msgspec says once the flaws that leave a value's structure intact are patched.

    It reports a lone surrogate as truncated data, which would hide the real cause.
    """
    if "\\u" in text:
        text = _LONE_SURROGATE.sub(lambda found: "______" if found[1] else found[0], text)
    if "NaN" in text or "Infinity" in text:
        text = _NON_NUMBER.sub(lambda found: "1" * len(found[1] or "") or found[0], text)
    try:
        check_json(text.encode(errors="surrogateescape"))
    except RecursionError:
        return "recursion"
    except msgspec.DecodeError as error:
        return str(error).removeprefix("JSON is malformed: ")
    return None
