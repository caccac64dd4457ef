"""Keeps a sender's threads idle while a uWSGI master loads the application.

The master forks its workers straight after the load. It does not hold the GIL as it forks, and it
gives no notice. If another thread holds the GIL just then, the worker waits for it for ever. The
master also runs no exit hooks. So each use of a sender there waits until its work is done.
"""

import logging
import os
import sys
import time
from collections.abc import Callable

#: The most that all of those waits may add to the load.
MOST_SECONDS = 10.0
#: The time that the sender's threads take to go idle after a delivery, the spool's included.
SETTLE_SECONDS = 0.02

_seconds_left = MOST_SECONDS


def is_the_master() -> bool:
    """With no master, this is true of the first worker until it has forked the others."""
    uwsgi = sys.modules.get("uwsgi")
    if uwsgi is None or not hasattr(uwsgi, "worker_id"):  # Outside uWSGI the name may be a stub.
        return False
    return bool(uwsgi.worker_id() == 0 and uwsgi.masterpid() in (0, os.getpid()))


def wait_until_idle(flush: Callable[[float], None]) -> None:
    global _seconds_left
    if _seconds_left <= 0:
        return
    began_at = time.monotonic()
    flush(_seconds_left)
    time.sleep(SETTLE_SECONDS)
    _seconds_left -= time.monotonic() - began_at
    if _seconds_left <= 0:
        logging.getLogger("batchsender").warning(
            "uWSGI's master has waited %g s for its senders, and waits no more. A worker can hang "
            "if it is forked while they are busy; set lazy-apps or py-call-uwsgi-fork-hooks",
            MOST_SECONDS,
        )
