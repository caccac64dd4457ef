"""SIGTERM and SIGINT, for as long as any worker in the main thread listens."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_listeners: list[Callable[[], None]] = []
_earlier: dict[int, Any] = {}


@contextmanager
def on_each_signal(listener: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    if not _listeners:
        _earlier.update({n: signal.signal(n, _tell) for n in (signal.SIGTERM, signal.SIGINT)})
    _listeners.append(listener)
    try:
        yield
    finally:
        if listener in _listeners:  # not in a forked child
            _listeners.remove(listener)
        if not _listeners:
            _stop_listening()


def _stop_listening() -> None:
    _listeners.clear()
    for number, earlier in _earlier.items():
        if signal.getsignal(number) is _tell:
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def _tell(number: int, frame: FrameType | None) -> None:
    for listener in _listeners:
        listener()
    # A program that handles SIGTERM itself, as a web server does, must go on hearing of both.
    if callable(_earlier[signal.SIGTERM]) and callable(_earlier[number]):
        _earlier[number](number, frame)


if hasattr(os, "register_at_fork"):  # or a process that a handler forks would ignore SIGTERM
    os.register_at_fork(after_in_child=_stop_listening)
