"""The lock over a sender's state. A signal handler or a finalizer can use it without deadlock."""

import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

Args = TypeVarTuple("Args")
T = TypeVar("T")

#: After this, a caller that must not block assumes that the lock's holder is waiting for it.
LOCK_TIMEOUT = 1.0


class Unavailable(Exception):
    """The change was not made, because the caller could wait for the lock for ever."""


class StateLock:
    """Runs changes to the sender's state one at a time. None of them waits or calls user code.

    Any thread may use it. It owns the postponed changes and the pending wakeups.

    A signal handler or a finalizer can interrupt a change. Waiting for the lock could then deadlock
    in two ways, so `run` raises Unavailable and the caller can `postpone` its change:

    * The interrupting code calls the sender. The lock is reentrant, so `_is_busy` detects this.
    * It waits for another thread, such as the holder of a log handler's lock, and that thread
      calls the sender. Only a timeout detects this.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Also for a forked child, where the thread that held the lock no longer exists."""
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
            except RuntimeError:  # The lock was never acquired.
                pass

    @property
    def is_held_by_this_thread(self) -> bool:
        """If so, the caller has interrupted a change, and must not wait for another thread."""
        return bool(self._lock._is_owned())  # type: ignore[attr-defined]

    def run_when_safe(self, change: Callable[[], object]) -> None:
        """Run the change now or, if the lock is unavailable, postpone it."""
        try:
            self.run(change, timeout=LOCK_TIMEOUT)
        except Unavailable:
            self.postpone(change)

    def postpone(self, change: Callable[[], object]) -> None:
        """Run the change as soon as the one that is under way is complete."""
        self._postponed.append(change)
        self._catch_up()

    def wake_later(self, wake: Callable[[], object]) -> None:
        """Waking is a system call, so it waits until the lock is released."""
        self._wakeups.append(wake)

    def _catch_up(self) -> None:
        """Run the postponed changes, and then the wakeups.

        If the lock is held they are left for its holder, who calls this after releasing it.
        """
        while self._postponed:
            try:
                self._run_alone(lambda: None, (), timeout=0)
            except Unavailable:
                return
        while self._wakeups and not self._is_busy:
            try:
                wake = self._wakeups.popleft()
            except IndexError:  # Another thread took the last one.
                return
            wake()
