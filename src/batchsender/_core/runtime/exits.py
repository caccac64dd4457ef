"""Runs the library's last acts when a process ends, by `os._exit` too.

Most hosts end a child with `os._exit`: multiprocessing, Celery, RQ and `socketserver` all do. It
skips `atexit` and gives no notice, so the only way to drain first is to wrap it.
"""

import _thread
import atexit
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, wraps
from types import ModuleType

from ..forks import notice_a_fork

Hook = Callable[[], None]

#: These send what is pending. They run before the hooks below, which report on the result.
drains_before_os_exit: list[Hook] = []
_hooks: list[Hook] = []
#: Each gives the seconds that the drains may need.
exit_allowances: list[Callable[[], float]] = []
#: What the hooks get beyond that. A log handler may block for ever, and `os._exit` must not.
SPARE_SECONDS = 2.0


def at_any_exit(hook: Hook) -> Hook:
    """As `atexit.register`, and the hook also runs before `os._exit`."""

    def run() -> None:
        notice_a_fork()
        hook()

    _hooks.append(run)
    atexit.register(run)
    return hook


@cache
def wrap_os_exit() -> None:
    """Only the first call does anything."""
    exit_at_once = os._exit

    def exit_in_time(status: int) -> None:
        seconds = SPARE_SECONDS + sum(allowance() for allowance in exit_allowances)
        time.sleep(min(seconds, _thread.TIMEOUT_MAX))
        exit_at_once(status)

    @wraps(exit_at_once)
    def drain_and_exit(status: int) -> None:
        if not isinstance(status, int):
            exit_at_once(status)  # This raises TypeError, and the program goes on.
        try:
            with suppress(RuntimeError):  # No thread can start at the interpreter's end.
                _thread.start_new_thread(exit_in_time, (status,))
            _run_the_hooks()
        finally:
            exit_at_once(status)

    # A module that has run `from os import _exit` has its own reference.
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # vars() would load a lazy module.
            if names.get("_exit") is exit_at_once:
                names["_exit"] = drain_and_exit


def _run_the_hooks() -> None:
    # A pool may terminate a child that has said goodbye, as Celery's does. It is ending already.
    with suppress(ValueError):  # Only the main thread can do this.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with ExitStack() as stack:  # It runs them last first, and goes on after one that raises.
        for hook in [*_hooks, *drains_before_os_exit]:
            stack.callback(hook)
