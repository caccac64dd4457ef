"""Drains the running blocking senders when their process ends.

An exit has three stages:

1. When the main thread returns, each sender flushes. Executors still take work then, and no
   `atexit` hook has closed anything that a handler uses.
2. In an `atexit` hook, each sender closes. The program's other threads have ended, and logging
   still works. A later use, by another hook or by another sender's close, starts it again.
3. After the last `atexit` hook, the senders close for good, and none can start on first use.

`os._exit` skips all of that, so the last two stages run just before it. They also run when a child
of multiprocessing is terminated.
"""

import atexit
import sys
import threading
from importlib import import_module
from math import inf
from time import monotonic
from typing import Protocol

from ..errors import SenderClosed
from ..forks import notice_a_fork, renew_after_fork
from ..runtime.exits import drains_before_os_exit
from ..runtime.session import after_each_close
from .loop_thread import LoopThread
from .sigterm import SigtermHook


class RunningSender(Protocol):
    """What the exit and fork hooks need of a `BlockingLifecycle`."""

    created_at: float
    thread: LoopThread

    def flush_for_exit(self) -> None: ...

    def close_for_exit(self, seconds_spent: float) -> None: ...

    def start_on_next_use(self) -> None: ...


class _ExitState:
    """Owns the running senders, and the stage that the exit has reached.

    Any thread may change it. It has no lock, since the caller may be a signal handler.
    """

    def __init__(self) -> None:
        self._reset()
        renew_after_fork(self._reset)

    def _reset(self) -> None:
        #: Each with the seconds of its `shutdown_timeout` that the first stage has used.
        self.running: dict[RunningSender, float] = {}
        self.main_has_returned = False
        self.has_closed_for_good = False


_state = _ExitState()


# For the senders.


def register(sender: RunningSender) -> None:
    """This also keeps a sender alive that the program no longer refers to."""
    _state.running.setdefault(sender, 0.0)


def is_registered(sender: RunningSender) -> bool:
    return sender in _state.running


def unregister(sender: RunningSender) -> None:
    _state.running.pop(sender, None)
    give_back_signals()


def take_signals() -> None:
    """Leaving `with Pool()` sends SIGTERM to its workers, which have done nothing wrong."""
    multiprocessing = sys.modules.get("multiprocessing.process")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        _sigterm.install()


def give_back_signals() -> None:
    if not _state.running:
        _sigterm.uninstall()


def newest_first() -> list[RunningSender]:
    """A sender that takes another's failures or logs is usually the older, so it closes later."""
    notice_a_fork()
    return sorted(_state.running.copy(), key=lambda sender: -sender.created_at)


def check_that_an_exit_will_follow() -> None:
    if _state.has_closed_for_good:
        raise SenderClosed("the process has drained its senders; send inside `with sender:`")


# The three stages.


def _flush_all() -> None:
    notice_a_fork()
    _state.main_has_returned = True
    try:
        for sender in newest_first():
            began_at = monotonic()
            sender.thread.release_the_spare_worker()
            sender.flush_for_exit()
            _state.running[sender] = monotonic() - began_at
    except (KeyboardInterrupt, SystemExit):
        _state.running = dict.fromkeys(_state.running, inf)  # No sender gets any more time.
        _close_for_good()
        raise


def _close_for_now() -> None:
    for sender in newest_first():
        _close(sender)
        sender.start_on_next_use()


def _close_for_good() -> None:
    _close_for_now()
    _state.has_closed_for_good = True
    while senders := newest_first():  # These were used again during the closes above.
        _close(senders[0])
    # A sender's own thread calls these too, but the process may end before it has finished.
    for hook in after_each_close:
        hook()


def _close(sender: RunningSender) -> None:
    sender.close_for_exit(_state.running.get(sender, 0.0))
    unregister(sender)


class _ExitHook:
    """Runs the second stage when `atexit` calls it, and the third when `atexit` releases it.

    `atexit` releases its hooks after the last has run, even a hook that was added too late to run.
    """

    def __call__(self) -> None:
        _close_for_now()

    def __del__(self) -> None:
        # With neither, this is no exit: a new child is clearing the hooks that it inherited.
        if _state.running or _state.main_has_returned:
            _close_for_good()


# Installing the hooks.

_sigterm = SigtermHook(_close_for_good, is_needed=lambda: bool(_state.running))
drains_before_os_exit.append(_close_for_good)
atexit.register(_ExitHook())
try:
    # The hooks of `threading` run newest first. This import adds the one that stops every
    # executor, so it has to come before ours.
    import_module("concurrent.futures.thread")
    threading._register_atexit(_flush_all)  # type: ignore[attr-defined]
except RuntimeError:  # The exit has already begun.
    _state.main_has_returned = True
