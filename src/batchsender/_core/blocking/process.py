"""What the running blocking senders do when their process forks or ends.

An exit has three stages. When the main thread returns they flush, while executors still take work
and before any `atexit` hook has closed what their handlers use. They close in a hook of their own,
when the program's other threads have ended and logging still works. A later use, by a hook or by
another sender's close, starts them again, and they close for good after the last hook.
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
from .terminate import before_dying_of_sigterm

FORK_PATIENCE_SECONDS = 5.0


class Sender(Protocol):
    _made_at: float
    _thread: LoopThread

    def _flush_for_exit(self) -> None: ...

    def _close_for_exit(self, spent: float) -> None: ...

    def _start_on_next_use(self) -> None: ...


class _Process:
    def __init__(self) -> None:
        self.running: dict[Sender, float] = {}  # each with the seconds that its exit has taken
        self.main_has_returned = self.has_ended = False
        self.forks: dict[int, threading.Event] = {}


_process = _Process()


def prepare_to_start(sender: Sender) -> None:
    remember(sender)
    for thread, is_over in _process.forks.copy().items():  # they began too early to see it
        if thread != threading.get_ident():
            is_over.wait(FORK_PATIENCE_SECONDS)
    _close_with_celerys_children()
    if _is_a_multiprocessing_child():
        before_dying_of_sigterm(_close_for_good)  # which leaving `with Pool()` sends
        if _process.main_has_returned:
            _Closer().start()


def remember(sender: Sender) -> None:
    """This also keeps alive a sender that the program has let go."""
    _process.running.setdefault(sender, 0.0)


def forget(sender: Sender) -> None:
    _process.running.pop(sender, None)


def check_that_an_exit_will_follow() -> None:
    if _process.has_ended:
        raise SenderClosed("the process has drained its senders; send inside `with sender:`")


def _newest_first() -> list[Sender]:
    """A sender that takes another's failures or logs is mostly made before it, so outlasts it."""
    return sorted(_process.running.copy(), key=lambda sender: -sender._made_at)


def _as_the_main_thread_returns() -> None:
    _process.main_has_returned = True
    if _process.running and _is_a_multiprocessing_child():
        _Closer().start()
    try:
        for sender in _newest_first():
            began = monotonic()
            sender._thread.release_the_spare_worker()
            sender._flush_for_exit()
            _process.running[sender] = monotonic() - began
    except (KeyboardInterrupt, SystemExit):
        _process.running = dict.fromkeys(_process.running, inf)
        _close_for_good()
        raise


def _close(sender: Sender) -> None:
    sender._close_for_exit(_process.running.get(sender, 0.0))
    forget(sender)


def _close_for_now() -> None:
    for sender in _newest_first():
        _close(sender)
        sender._start_on_next_use()


def _close_for_good(**_: object) -> None:
    _close_for_now()
    _process.has_ended = True
    while senders := _newest_first():  # any that were used meanwhile
        _close(senders[0])
    for hook in after_each_close:  # the process may end while another thread is still in them
        hook()


class _ExitHook:
    """`atexit` lets go of its hooks after the last has run, even of one added too late to run."""

    def __call__(self) -> None:
        _close_for_now()

    def __del__(self) -> None:
        if _process.running or _process.main_has_returned:  # or else a new child dropped its hooks
            _close_for_good()


def _close_with_celerys_children() -> None:
    """They end by `os._exit`, and this signal is their only notice."""
    if signals := sys.modules.get("celery.signals"):
        signals.worker_process_shutdown.connect(_close_for_good)


# Children of multiprocessing, which wait for their threads but skip `atexit`.


def _is_a_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing.process")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


class _Closer(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="batchsender-exit", daemon=False)

    def run(self) -> None:
        while others := [
            thread
            for thread in threading.enumerate()
            if thread.is_alive() and not thread.daemon and not isinstance(thread, _Closer)
        ]:
            others[0].join()
        _close_for_good()


# Forks.


def _before_fork() -> None:
    """A lock that a loop holds now, such as that of an import, stays locked in the child."""
    _close_with_celerys_children()  # a child's first use may be in a receiver of that signal
    is_over = _process.forks[threading.get_ident()] = threading.Event()
    for sender in _newest_first():
        sender._thread.hold_still(is_over, FORK_PATIENCE_SECONDS)


def _after_fork_in_parent() -> None:
    if is_over := _process.forks.pop(threading.get_ident(), None):
        is_over.set()


def _after_fork_in_child() -> None:
    global _process
    _process = _Process()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )

atexit.register(_ExitHook())
try:
    # These hooks run last to first, and this module's stops every executor.
    import_module("concurrent.futures.thread")
    threading._register_atexit(_as_the_main_thread_returns)  # type: ignore[attr-defined]
except RuntimeError:
    _process.main_has_returned = True
