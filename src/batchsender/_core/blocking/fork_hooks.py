"""Pauses the senders' event loops while their process forks.

A lock that a loop holds during a fork, such as that of an import, would stay locked in the child
for ever. So a fork has three stages:

1. Before it, each running sender's loop is paused between two callbacks, where it holds no lock.
2. After it, the parent resumes those loops.
3. The child has none of their threads. Each sender there is empty, and starts on its first use.
   `BlockingLifecycle` sees to that.

A fork that runs no hooks has only the third stage. `forks` explains how the child notices it.
"""

import os
import threading

from ..runtime.exits import wrap_os_exit
from . import exit_hooks

#: The longest that a fork waits for a loop, and that a loop or a start waits for a fork.
FORK_TIMEOUT = 5.0

#: The forks in progress, by the thread that forks. Each event is set when its fork is over.
_forks: dict[int, threading.Event] = {}


def wait_for_other_threads_forks() -> None:
    """A fork that is already in progress would not pause a loop that starts now."""
    for thread, is_over in _forks.copy().items():
        if thread != threading.get_ident():
            is_over.wait(FORK_TIMEOUT)


def _before_fork() -> None:
    # In `os._exit(work())`, a child looks up `_exit` before the work makes its first sender.
    wrap_os_exit()
    is_over = threading.Event()
    _forks[threading.get_ident()] = is_over
    for sender in exit_hooks.newest_first():
        sender.thread.pause(is_over, FORK_TIMEOUT)


def _after_fork_in_parent() -> None:
    if is_over := _forks.pop(threading.get_ident(), None):
        is_over.set()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_forks.clear
    )
