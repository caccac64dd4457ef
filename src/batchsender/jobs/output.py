"""Keeps what each job prints apart from what the others do."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from io import StringIO
from typing import Any, TextIO

MOST_CHARACTERS = 1_000_000
CUT_SHORT = "\n[the rest of the output was cut]\n"

_captured: ContextVar[StringIO | None] = ContextVar("batchsender.output", default=None)
_installing = threading.Lock()


class _Tee:
    """Stands in for sys.stdout, which is one object for all tasks and threads."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        if (kept := _captured.get()) is not None and (room := MOST_CHARACTERS - kept.tell()) >= 0:
            kept.write(text if len(text) <= room else text[:room] + CUT_SHORT)
        return self._stream.write(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def capturing() -> Iterator[StringIO]:
    with _installing:
        if not isinstance(sys.stdout, _Tee):
            sys.stdout = _Tee(sys.stdout)  # for good: it changes nothing outside a job
    token = _captured.set(kept := StringIO())
    try:
        yield kept
    finally:
        _captured.reset(token)
