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

def make(handler=write, *, on_failure=None, spool=None, linger=600, **settings):
    settings = SenderSettings(linger=linger, **settings)
    sender = BlockingSender(settings, on_failure=on_failure, spool=spool)
    sender.add_message_handler(GlobalMessageHandler(handler) if callable(handler) else handler)
    return sender

def enqueue(sender, numbers=range(10), channel="events"):
    for number in numbers:
        sender.enqueue(number, channel)

def after_the_main_thread(work):
    threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()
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
