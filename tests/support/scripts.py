"""Whole programs that use a BlockingSender, for tests of how they end and fork."""

import os
import subprocess
import sys
import textwrap

# With this linger nothing is sent before the exit, which therefore has to do all of the work.
PRELUDE = """
import asyncio, atexit, os, signal, sys, threading, time
from batchsender import *

def write(messages):
    os.write(1, "".join(f"{message.payload}\\n" for message in messages).encode())

def hang(messages):
    time.sleep(600)

senders = []  # One that is dropped would not wait for the exit.

def make(handler=write, *, on_failure=None, spool=None, linger=600, **settings):
    settings = SenderSettings(linger=linger, **settings)
    sender = BlockingSender(settings, on_failure=on_failure, spool=spool)
    sender.add_message_handler(GlobalMessageHandler(handler) if callable(handler) else handler)
    senders.append(sender)
    return sender

def enqueue(sender, numbers=range(10), channel="events"):
    for number in numbers:
        sender.enqueue(number, channel)

def after_the_main_thread(work):
    threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()
"""

#: For after a prelude. It forks in C, as uWSGI does, so that none of Python's hooks run.
FORK_WITHOUT_HOOKS = """
import ctypes, glob, os, signal, time

def fork_without_hooks():
    def count_busy_threads():
        return sum(") S " not in open(path).read() for path in glob.glob("/proc/self/task/*/stat"))

    # A thread that wanted the GIL at this moment would leave the child waiting for it.
    while True:
        time.sleep(0.05)
        if count_busy_threads() <= 1:
            break
    if (pid := ctypes.PyDLL(None).fork()) == 0:
        signal.alarm(30)  # a deadlocked child must not outlive the test
    return pid

def in_a_child_without_hooks(work, end=lambda: os._exit(0)):
    if (pid := fork_without_hooks()) == 0:
        work()
        end()
    assert os.waitpid(pid, 0)[1] == 0
"""


class Script:
    """A program that prints the numbers that reach its handler."""

    def __init__(self, folder, source, *arguments, before=PRELUDE, **environment):
        (folder / "script.py").write_text(before + textwrap.dedent(source))
        result = subprocess.run(
            [
                sys.executable,
                "-W",
                "ignore:This process:DeprecationWarning",
                "script.py",
                *arguments,
            ],
            capture_output=True,
            text=True,
            timeout=60,
            cwd=folder,
            env={**os.environ, **environment},
        )
        self.status, self.errors = result.returncode, result.stderr
        self.arrived = sorted(map(int, result.stdout.split()))

    def delivered_quietly(self, expected):
        assert (self.errors, self.status) == ("", 0), f"status {self.status}: {self.errors}"
        assert self.arrived == list(expected), f"{len(self.arrived)} arrived: {self.arrived[:20]}"
