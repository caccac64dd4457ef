"""Keeps what each job prints apart from what the others do."""

import re
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from io import StringIO
from typing import Any, TextIO

from .context import running

MOST_CHARACTERS = 1_000_000
CUT_SHORT = "\n[the rest of the output was cut]\n"

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Output:
    """Text that stops growing at the limit."""

    def __init__(self) -> None:
        self.job = running.get()
        self._kept = StringIO()

    def add(self, text: str) -> str:
        """Return the part that it kept."""
        if (room := MOST_CHARACTERS - self._kept.tell()) < 0:
            return ""
        part = text if len(text) <= room else text[:room] + CUT_SHORT
        self._kept.write(part)
        return part

    @property
    def text(self) -> str:
        return self._kept.getvalue()


_captured: ContextVar[Output | None] = ContextVar("batchsender.output", default=None)
_installing = threading.Lock()


class _Tee:
    """Stands in for sys.stdout, which is one object for all tasks and threads."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        keep(text)
        return _write_unkept(self._stream, text)  # the stream may wrap an earlier _Tee

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def capturing() -> Iterator[Output]:
    with _installing:
        if not isinstance(sys.stdout, _Tee | None):
            sys.stdout = _Tee(sys.stdout)  # for good: it changes nothing outside a job
    token = _captured.set(output := Output())
    try:
        yield output
    finally:
        _captured.reset(token)


def show(text: str) -> None:
    """Print a stranger's text. The job's output has it as it is, but no terminal will obey it."""
    keep(text)
    with suppress(AttributeError, OSError, ValueError):  # a broken stdout fails no job
        _write_unkept(sys.stdout, _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text))
        sys.stdout.flush()


def keep(text: str) -> None:
    """Add it to the running job's output, without printing it."""
    # With sync://, a job runs inside the one that dispatches it.
    if (output := _captured.get()) is not None and output.job is running.get():
        output.add(text)


def _write_unkept(stream: TextIO, text: str) -> int:
    token = _captured.set(None)
    try:
        return stream.write(text)
    finally:
        _captured.reset(token)
