"""Drains the running blocking senders when their process ends.

An exit has three stages:

1. When the main thread returns, each sender flushes. Executors still take work then, and no
   `atexit` hook has closed anything that a handler uses.
2. In an `atexit` hook, each sender closes. The program's other threads have ended, and logging
   still works. A later use, by another hook or by another sender's close, starts it again.
3. After the last `atexit` hook, the senders close for good, and none can start on first use.

A child of multiprocessing or of Celery skips `atexit`. There a thread, a SIGTERM handler or
Celery's own signal runs the last two stages.
"""

import atexit
import os
import sys
import threading
from importlib import import_module
from math import inf
from time import monotonic
from typing import Protocol

from ..errors import SenderClosed
from ..runtime.session import after_each_close
from .loop_thread import LoopThread
from .sigterm import run_before_dying_of_sigterm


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
        #: Each with the seconds of its `shutdown_timeout` that the first stage has used.
        self.running: dict[RunningSender, float] = {}
        self.main_has_returned = False
        self.has_closed_for_good = False


_state = _ExitState()


# For the senders.


def register(sender: RunningSender) -> None:
    """This also keeps a sender alive that the program no longer refers to."""
    _state.running.setdefault(sender, 0.0)


def unregister(sender: RunningSender) -> None:
    _state.running.pop(sender, None)


def newest_first() -> list[RunningSender]:
    """A sender that takes another's failures or logs is usually the older, so it closes later."""
    return sorted(_state.running.copy(), key=lambda sender: -sender.created_at)


def check_that_an_exit_will_follow() -> None:
    if _state.has_closed_for_good:
        raise SenderClosed("the process has drained its senders; send inside `with sender:`")


# The three stages.


def _flush_all() -> None:
    _state.main_has_returned = True
    if _state.running and _is_a_multiprocessing_child():
        _ClosingThread().start()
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


def _close_for_good(**_: object) -> None:
    """Celery passes keyword arguments to the receivers of its signals."""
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


# Child processes that skip `atexit`.


def hook_into_celery() -> None:
    """Celery's children end by `os._exit`, and this signal is their only notice."""
    if signals := sys.modules.get("celery.signals"):
        signals.worker_process_shutdown.connect(_close_for_good)


def hook_into_multiprocessing() -> None:
    if _is_a_multiprocessing_child():
        run_before_dying_of_sigterm(_close_for_good)  # Leaving `with Pool()` sends SIGTERM.
        if _state.main_has_returned:
            _ClosingThread().start()


def _is_a_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing.process")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


class _ClosingThread(threading.Thread):
    """Closes the senders once the program's other threads have ended.

    A child of multiprocessing waits for its threads before it ends, so it waits for this one too.
    """

    def __init__(self) -> None:
        super().__init__(name="batchsender-exit", daemon=False)

    def run(self) -> None:
        while others := [
            thread
            for thread in threading.enumerate()
            if thread.is_alive() and not thread.daemon and not isinstance(thread, _ClosingThread)
        ]:
            others[0].join()
        _close_for_good()


# Installing the hooks.


def _reset_in_child() -> None:
    global _state
    _state = _ExitState()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)

atexit.register(_ExitHook())
try:
    # The hooks of `threading` run newest first. This import adds the one that stops every
    # executor, so it has to come before ours.
    import_module("concurrent.futures.thread")
    threading._register_atexit(_flush_all)  # type: ignore[attr-defined]
except RuntimeError:  # The exit has already begun.
    _state.main_has_returned = True
