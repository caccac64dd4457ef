"""Runs a function on SIGTERM, in a process that would otherwise die of it at once."""

import os
import signal
import threading
import time
from collections.abc import Callable

from ..forks import renew_after_fork
from ..runtime.lock import LOCK_TIMEOUT
from ..runtime.signal_handlers import is_the_main_thread

#: How many times after a SIGTERM, and how far apart, the main thread is woken.
WAKE_ATTEMPTS = 20
WAKE_INTERVAL_SECONDS = 0.1


class SigtermHook:
    """Owns SIGTERM, SIGURG and the signal wakeup fd while `is_needed`, if nothing else has them.

    Python runs a signal handler only once the main thread wakes. A signal does not wake that thread
    if it comes just as the thread begins to wait, or if the kernel gives it to another thread. So a
    helper thread learns of each signal through the wakeup fd (the self-pipe trick), and sends the
    main thread a harmless SIGURG until the handler has run.
    """

    def __init__(self, before_dying: Callable[[], None], is_needed: Callable[[], bool]) -> None:
        self._before_dying = before_dying
        self._is_needed = is_needed
        #: The handlers that it has installed, by signal.
        self._taken: dict[int, object] = {}
        self._wakeup_fd: int | None = None
        renew_after_fork(self._after_fork)

    def _after_fork(self) -> None:
        if is_the_main_thread():
            self._give_back()

    def install(self) -> None:
        """Does nothing outside the main thread, or if SIGTERM has a handler."""
        if not (is_the_main_thread() and self._take(signal.SIGTERM, self._on_sigterm)):
            return
        if hasattr(signal, "SIGURG") and self._take(signal.SIGURG, self._uninstall_unless_needed):
            self._take_the_wakeup_fd()

    def uninstall(self) -> None:
        """Safe from any thread. Only the main one can change signals, so another asks it to."""
        if is_the_main_thread():
            self._uninstall_unless_needed()
        elif hasattr(signal, "SIGURG") and self._has(signal.SIGURG):
            _wake_the_main_thread()

    # Taking and giving back. These run on the main thread.

    def _take(self, number: int, handler: Callable[..., None]) -> bool:
        if signal.getsignal(number) is signal.SIG_DFL:
            self._taken[number] = handler
            signal.signal(number, handler)
            return True
        return False

    def _has(self, number: int) -> bool:
        return number in self._taken and signal.getsignal(number) is self._taken.get(number)

    def _take_the_wakeup_fd(self) -> None:
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        if (earlier := signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(earlier)  # It is an event loop's, and any signal wakes that loop.
            os.close(read_end)
            os.close(write_end)
            return
        self._wakeup_fd = write_end
        name = "batchsender-signals"
        threading.Thread(target=self._watch, args=[read_end], name=name, daemon=True).start()

    def _uninstall_unless_needed(self, *_: object) -> None:
        if not self._is_needed():
            self._give_back()

    def _give_back(self) -> None:
        """Whatever the program has installed meanwhile stays."""
        for number in list(self._taken):
            if self._has(number):
                signal.signal(number, signal.SIG_DFL)
        self._taken.clear()
        ours, self._wakeup_fd = self._wakeup_fd, None
        if ours is None:
            return
        if (current := signal.set_wakeup_fd(-1)) == ours:
            os.close(ours)  # This also ends the helper thread.
        else:  # Ours stays open, because whoever replaced it may put it back.
            signal.set_wakeup_fd(current)

    # Dying.

    def _on_sigterm(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        thread = threading.Thread(target=self._run_and_die, name="batchsender-exit", daemon=False)
        thread.start()
        # The wait is short because the interrupted code may hold a lock that the thread needs.
        thread.join(LOCK_TIMEOUT)

    def _run_and_die(self) -> None:
        try:
            self._before_dying()
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    def _watch(self, read_end: int) -> None:
        while numbers := os.read(read_end, 512):
            if signal.SIGTERM not in numbers:
                continue
            for _ in range(WAKE_ATTEMPTS):
                time.sleep(WAKE_INTERVAL_SECONDS)
                if self._has(signal.SIGTERM):  # The handler removes itself when it runs.
                    _wake_the_main_thread()
        os.close(read_end)


def _wake_the_main_thread() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
