"""Tells a signal handler's work from that of the code that it interrupted.

Python runs a signal handler on top of whatever the main thread is doing, and leaves no mark of it.
So a `sys.exit()` on SIGTERM can seem to come from a message handler, whose own `sys.exit()` only
fails its call. Where the evidence is unclear, the exit counts as the signal's.
"""

import inspect
import signal
import threading
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from types import CodeType, FrameType

_DELETED = object()


def find_a_signals_exit(error: BaseException) -> SystemExit | None:
    """The error itself or, since a task group may have wrapped it, one of its members."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(find_a_signals_exit, error.exceptions)), None)
    if not isinstance(error, SystemExit) or not is_the_main_thread():
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(frame.f_code is call_in_a_worker_thread.__code__ for frame in frames):
        return None
    # A signal handler that is written in C has no frame, so any exit may be its own.
    return error if has_a_signal_handler(frames) or None in _installed_code() else None


def call_in_a_worker_thread(work: Callable[[], object]) -> list[object]:
    """Its frame shows that an error comes from a thread that runs no signal handlers.

    The result is in a list because trio refuses a bare coroutine.
    """
    return [work()]


def has_a_signal_handler(frames: Iterable[FrameType]) -> bool:
    installed = _installed_code()
    return any(frame.f_code in installed or _was_given_a_frame(frame) for frame in frames)


def is_the_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _installed_code() -> set[CodeType | None]:
    handlers = map(signal.getsignal, signal.valid_signals())
    return {
        _code_of(handler)
        for handler in handlers
        if callable(handler) and handler is not signal.default_int_handler
    }


def _code_of(handler: Callable[..., object]) -> CodeType | None:
    """None for a callable that is written in C."""
    while isinstance(handler, partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _was_given_a_frame(frame: FrameType) -> bool:
    """This finds a signal handler that has uninstalled itself, by the frame that Python passes."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name, _DELETED) for name in names]
    if rest is not None:
        others = values.get(rest, (_DELETED, _DELETED))
        arguments += others if isinstance(others, tuple) else ()
    # Some handlers begin with `del number, frame`, to show that they use neither.
    has_deleted_two = sum(argument is _DELETED for argument in arguments) >= 2
    return has_deleted_two or any(type(argument) is FrameType for argument in arguments)
