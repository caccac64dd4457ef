"""Functions for jobs with process=True, which a child process must be able to import."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

from batchsender.jobs import JobRejected, RetryLater, current_job

wrapped = []


def around(job):
    wrapped.append(job.id)
    yield


def whereabouts(number: int) -> list[int]:
    print("hello from", number)
    assert wrapped[-1] == current_job().id
    return [os.getpid(), number]


async def doubled(numbers: list[int]) -> int:
    return 2 * numbers[1]


def stuck(path: str) -> None:
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    Path(path).write_text(f"{os.getpid()} {helper.pid}")
    ctypes.PyDLL(None).sleep(60)  # This holds the GIL.


class Odd(Exception):
    def __init__(self, first, second):  # Pickle cannot rebuild such an error.
        super().__init__(f"{first} and {second}")


def ends(how: str) -> None:
    if how == "crash":
        os._exit(1)
    raise {"odd": Odd(1, 2), "reject": JobRejected("no"), "later": RetryLater(0)}[how]
