"""The one lock, safe to meet again from a signal handler or a finalizer."""

import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

Args = TypeVarTuple("Args")
T = TypeVar("T")

LOCK_TIMEOUT = 1.0


class Unavailable(Exception):
    """The change was not made, because the caller could wait for the lock for ever."""


class StateLock:
    """Runs changes to the sender's state one at a time. None of them waits or calls user code.

    But a signal handler or a finalizer can interrupt one, and then call the sender, or wait for a
    lock (a log handler's, say) whose owner calls the sender.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._is_busy = False
        self._postponed: deque[Callable[[], object]] = deque()
        self._wakeups: deque[Callable[[], object]] = deque()

    def run(self, change: Callable[[*Args], T], *args: *Args, timeout: float = -1) -> T:
        """Raises Unavailable in interrupting code, or after waiting for `timeout` seconds."""
        try:
            return self._run_alone(change, args, timeout)
        finally:
            self._catch_up()

    def _run_alone(self, change: Callable[[*Args], T], args: tuple[*Args], timeout: float) -> T:
        try:
            if not self._lock.acquire(True, timeout) or self._is_busy:
                raise Unavailable
            try:
                self._is_busy = True
                while self._postponed:
                    self._postponed.popleft()()
                return change(*args)
            finally:
                self._is_busy = False
        finally:
            # Not suppress(): a KeyboardInterrupt in that call would leave the lock held.
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:  # never acquired
                pass

    def run_when_safe(self, change: Callable[[], object]) -> None:
        try:
            self.run(change, timeout=LOCK_TIMEOUT)
        except Unavailable:
            self.postpone(change)

    def postpone(self, change: Callable[[], object]) -> None:
        """Session it as soon as the change that is under way is complete."""
        self._postponed.append(change)
        self._catch_up()

    def wake_later(self, wake: Callable[[], object]) -> None:
        """Waking is a system call, so it waits until the lock is released."""
        self._wakeups.append(wake)

    def _catch_up(self) -> None:
        # Whoever has the lock comes here next, so what cannot be done now is left to them.
        while self._postponed:
            try:
                self._run_alone(lambda: None, (), timeout=0)
            except Unavailable:
                return
        while self._wakeups and not self._is_busy:
            try:
                wake = self._wakeups.popleft()
            except IndexError:  # another thread took the last one
                return
            wake()
