"""Functions for jobs with process=True, which a child process must be able to import."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import time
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


class Refusal(JobRejected):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def forks_and_is_signalled() -> None:
    os.kill(os.getpid(), signal.SIGINT)
    os.kill(os.getpid(), signal.SIGTERM)
    with multiprocessing.get_context("fork").Pool(1) as pool:  # It ends its process by SIGTERM.
        pool.apply_async(time.sleep, [60])
        time.sleep(0.1)
    raise Refusal(1, 2)
