"""The one lock, safe to meet again from a signal handler or a finalizer."""

import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

Args = TypeVarTuple("Args")
T = TypeVar("T")


class Guard:
    """Runs changes to the sender's state one at a time. None of them waits or calls user code."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_busy = False
        self._postponed: deque[Callable[[], object]] = deque()
        self._wakeups: deque[Callable[[], object]] = deque()

    def run(self, change: Callable[[*Args], T], *args: *Args) -> T:
        try:
            with self._lock:
                was_busy = self._is_busy
                try:
                    self._is_busy = True
                    return change(*args)
                finally:
                    self._is_busy = was_busy
                    while self._postponed and not was_busy:
                        self._run_postponed()
        finally:
            self._send_wakeups()

    def is_interrupting(self) -> bool:
        """Whether the caller broke into a half-made change on its own thread."""
        if not self._is_busy:
            return False
        with self._lock:  # waits out another thread's change, but not our own
            return self._is_busy

    def run_when_safe(self, change: Callable[[], object]) -> None:
        """Run now or, from interrupting code, as soon as the interrupted change is complete."""
        if self.is_interrupting():
            self._postponed.append(change)
        else:
            self.run(change)

    def wake_later(self, wake: Callable[[], object]) -> None:
        """Waking is a system call, so it waits until the lock is released."""
        self._wakeups.append(wake)

    def _run_postponed(self) -> None:
        try:
            self._is_busy = True
            while self._postponed:
                self._postponed.popleft()()
        finally:
            self._is_busy = False

    def _send_wakeups(self) -> None:
        while self._wakeups:
            try:
                wake = self._wakeups.popleft()
            except IndexError:  # another thread took the last one
                return
            wake()
