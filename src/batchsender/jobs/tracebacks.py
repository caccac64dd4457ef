"""A failed job's traceback, with only the frames of the user's code and the libraries it calls."""

import os
import traceback
from types import TracebackType

from .._core.handler import describe
from .._core.message import MAX_ERROR_LENGTH, TRACEBACK_HEADING

#: The packages whose frames stand between a worker and a job.
_OURS = ("batchsender", "anyio", "asyncio", "trio", "outcome", "concurrent", "contextlib")
#: An error from a child process has its frames, as text, in this attribute.
FRAMES = "_batchsender_frames"
#: How the note begins that has its whole traceback.
IN_THE_CHILD = "In the child process:"
#: The worker puts a few words before the last error of a message that it sets aside.
_ROOM = MAX_ERROR_LENGTH - 60


def drop_our_frames(error: BaseException) -> None:
    """From the error and all that led to it."""
    waiting, seen = [error], set()
    while waiting:
        each = waiting.pop()
        if id(each) not in seen:
            seen.add(id(each))
            each.__traceback__ = _theirs(each.__traceback__)
            waiting += filter(None, (each.__cause__, each.__context__))
            waiting += each.exceptions if isinstance(each, BaseExceptionGroup) else ()


def _theirs(entry: TracebackType | None) -> TracebackType | None:
    entries = []
    while entry is not None:
        if str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0] not in _OURS:
            entries.append(entry)
        entry = entry.tb_next
    for each in reversed(entries):
        entry = TracebackType(entry, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return entry


def frames_of(error: BaseException) -> list[str]:
    """A line for each, innermost first."""
    lines = [
        f"{_short(frame.f_code.co_filename)}:{line} in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return getattr(error, FRAMES, None) or lines[::-1]


def to_store(error: BaseException, summary: str) -> str:
    """The summary and as many frames as fit in a last error. The job's own is always one."""
    if not (frames := frames_of(error)):
        return summary
    *inner, outermost = (f"\n  {frame}" for frame in frames)
    text = summary[: _ROOM // 2] + TRACEBACK_HEADING
    while inner and len(text + inner[0] + outermost) <= _ROOM:
        text += inner.pop(0)
    return text + ("\n  ..." if inner else "") + outermost


def summary_of(error: BaseException) -> str:
    """The error's type and text. A child's traceback, which it has as a note, is left out."""
    return describe(error).partition(f"\n{IN_THE_CHILD}")[0]


def _short(path: str) -> str:
    return os.sep.join(path.split(os.sep)[-2:])
