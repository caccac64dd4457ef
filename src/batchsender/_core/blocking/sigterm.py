"""Runs a function on SIGTERM, in a process that would otherwise die of it at once."""

import os
import signal
import threading
import time
from collections.abc import Callable

from ..runtime.lock import LOCK_TIMEOUT

#: How many times after a SIGTERM, and how far apart, the main thread is woken.
WAKE_ATTEMPTS = 20
WAKE_INTERVAL_SECONDS = 0.1


def run_before_dying_of_sigterm(function: Callable[[], None]) -> None:
    """Does nothing outside the main thread, or if the signal has a handler."""

    def run_and_die() -> None:
        try:
            function()
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_sigterm(number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        thread = threading.Thread(target=run_and_die, name="batchsender-exit", daemon=False)
        thread.start()
        # The wait is short because the interrupted code may hold a lock that the thread needs.
        thread.join(LOCK_TIMEOUT)

    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        _wake_main_thread_on_sigterm(on_sigterm)
        signal.signal(signal.SIGTERM, on_sigterm)


def _wake_main_thread_on_sigterm(handler: object) -> None:
    """Make sure that the handler runs, which Python does only once the main thread wakes.

    A signal does not wake that thread if it comes just as the thread begins to wait, or if the
    kernel gives it to another thread. So a helper thread learns of each signal through a pipe (the
    self-pipe trick), and sends the main thread a harmless SIGURG until the handler has run.
    """
    if not hasattr(signal, "SIGURG") or signal.getsignal(signal.SIGURG) is not signal.SIG_DFL:
        return
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    if (earlier := signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)) != -1:
        signal.set_wakeup_fd(earlier)  # It is an event loop's, and every signal wakes that loop.
        os.close(read_end)
        os.close(write_end)
        return
    signal.signal(signal.SIGURG, lambda number, frame: None)
    main_thread = threading.get_ident()

    def watch_signals() -> None:
        while numbers := os.read(read_end, 512):
            if signal.SIGTERM not in numbers:
                continue
            for _ in range(WAKE_ATTEMPTS):
                time.sleep(WAKE_INTERVAL_SECONDS)
                if signal.getsignal(signal.SIGTERM) is handler:  # It removes itself when it runs.
                    signal.pthread_kill(main_thread, signal.SIGURG)

    threading.Thread(target=watch_signals, name="batchsender-signals", daemon=True).start()
