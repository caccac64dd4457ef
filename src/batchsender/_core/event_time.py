"""When the event that is being enqueued happened, for destinations that store a time."""

import threading
import time


class _ThisThread(threading.local):
    """Owns the time of the log record that this thread is enqueuing, if any.

    It is not a context variable, which the callbacks that `enqueue` schedules would inherit.
    """

    seconds: float | None = None


record_time = _ThisThread()


def event_time() -> float:
    """Return the Unix time of the event that is being enqueued. Call it in a handler's `check`.

    Under a `LogHandler` this is the log record's own time. Otherwise it is the present time.
    """
    seconds = record_time.seconds
    return time.time() if seconds is None else seconds
