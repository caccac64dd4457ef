"""All that is printed passes here, so that users' text stays text and passwords stay hidden."""

import json
import logging
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click
import msgspec

from .._core.errors import needs_extra

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

_NOT_PLAIN = re.compile(r"[^ -~]")
_PASSWORD = re.compile(
    r"(://[^:/\s]*:)\S+(?=@)|(\b(?:password|sig|token|accountkey)=)[^&;\s]+", re.IGNORECASE
)
_WIDTH_OF_A_PIPE = 10_000  # so that a row stays one line, for grep


def safe(text: str) -> str:
    """With each control character written as its escape in JSON."""
    if text.isprintable():
        return text
    return _NOT_PLAIN.sub(lambda c: c[0] if c[0].isprintable() else json.dumps(c[0])[1:-1], text)


def counted(count: int, noun: str = "message") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def say(text: str) -> None:
    _write(safe(text))


def say_json(value: object) -> None:
    text = msgspec.json.format(msgspec.json.encode(value, enc_hook=repr), indent=0).decode()
    click.echo(safe(text).encode())  # JSON is UTF-8, whatever the terminal's encoding


def say_table(table: "Table") -> None:
    screen = console()
    with screen.capture() as drawn:
        screen.print(table)
    _write("\n".join(line.rstrip() for line in drawn.get().splitlines()))


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding))


def complain(*lines: str) -> None:
    for line in lines:
        sys.stderr.write(safe(_PASSWORD.sub(r"\1\2***", line)) + "\n")
    sys.stderr.flush()


def console(*, stderr: bool = False) -> "Console":
    with needs_extra("cli"):
        from rich.console import Console  # late, since it is slow to load

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _WIDTH_OF_A_PIPE
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[str]
) -> "Table":
    """`right` names the columns of numbers."""
    with needs_extra("cli"):
        from rich.table import Table
        from rich.text import Text

    result = Table(box=None, pad_edge=False)
    for heading in headings:
        is_number = heading in right
        result.add_column(
            heading, justify="right" if is_number else "left", overflow="fold", no_wrap=is_number
        )
    for row in rows:
        result.add_row(*(Text(safe(cell)) for cell in row))
    return result


class _Log(logging.Handler):
    def __init__(self, line_format: str, tracebacks: bool) -> None:
        super().__init__()
        self._lines, self._tracebacks = logging.Formatter(line_format), tracebacks

    def emit(self, record: logging.LogRecord) -> None:
        try:
            record.message, record.asctime = record.getMessage(), self._lines.formatTime(record)
            complain(self._lines.formatMessage(record))
            if self._tracebacks and record.exc_info:
                # Indented, so that no text in an error can pass for a log line.
                lines = self._lines.formatException(record.exc_info).split("\n")
                complain(*(f"  {line}" for line in lines))
        except Exception:
            self.handleError(record)


@contextmanager
def logging_to_stderr(line_format: str, *, tracebacks: bool = False) -> Iterator[None]:
    handler = _Log(line_format, tracebacks)
    # aiormq logs a traceback for each lost connection, which our own lines report already.
    handler.addFilter(lambda record: not record.name.startswith("aiormq."))
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
