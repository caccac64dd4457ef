"""A last act on SIGTERM, for a process that would otherwise die of it at once."""

import os
import signal
import threading
import time
from collections.abc import Callable

from ..runtime.lock import LOCK_TIMEOUT

NUDGES, NUDGE_SECONDS = 20, 0.1


def before_dying_of_sigterm(act: Callable[[], None]) -> None:
    """Does nothing outside the main thread, or if the signal has a handler."""

    def act_and_die() -> None:
        try:
            act()
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_terminate(number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        closer = threading.Thread(target=act_and_die, name="batchsender-exit", daemon=False)
        closer.start()
        closer.join(LOCK_TIMEOUT)  # no longer: the interrupted code may hold a lock it needs

    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        _see_that_it_runs(on_terminate)
        signal.signal(signal.SIGTERM, on_terminate)


def _see_that_it_runs(handler: object) -> None:
    """Python runs a handler only once the main thread wakes. A signal that comes just as that
    thread begins to wait, or that the kernel gives to another, does not wake it; so we do.
    """
    if not hasattr(signal, "SIGURG") or signal.getsignal(signal.SIGURG) is not signal.SIG_DFL:
        return
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    if (earlier := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) != -1:
        signal.set_wakeup_fd(earlier)  # an event loop's, which every signal wakes
        os.close(reading)
        os.close(writing)
        return
    signal.signal(signal.SIGURG, lambda number, frame: None)
    main = threading.get_ident()

    def nudge() -> None:
        while numbers := os.read(reading, 512):
            for _ in range(NUDGES if signal.SIGTERM in numbers else 0):
                time.sleep(NUDGE_SECONDS)
                if signal.getsignal(signal.SIGTERM) is handler:
                    signal.pthread_kill(main, signal.SIGURG)

    threading.Thread(target=nudge, name="batchsender-signals", daemon=True).start()
