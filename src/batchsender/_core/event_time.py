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
    """For a handler's `check`: the log record's own time under a `LogHandler`, or else now."""
    seconds = record_time.seconds
    return time.time() if seconds is None else seconds
