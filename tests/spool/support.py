import signal
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing

from batchsender import RetryPolicy
from batchsender.testing import FakeHandler

from ..support.helpers import make_sender

QUICK = RetryPolicy(initial_delay=0.005, max_delay=0.02)
PRELUDE = """
import asyncio, os, signal, sys, time
from batchsender import *

async def down(messages):
    raise ConnectionError("down")

def die():
    os.kill(os.getpid(), signal.SIGKILL)

sender = QueueMessageSender(spool=sys.argv[1])
sender.add_message_handler(GlobalMessageHandler(down))
"""


def start_program(body, spool, **options):
    """`body` is that of an async main, with a spooled `sender` whose destination is down."""
    body = textwrap.indent(textwrap.dedent(body), "    ")
    source = f"{PRELUDE}\nasync def main():\n{body}\nasyncio.run(main())"
    command = [sys.executable, "-c", source, spool]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def run_until_it_dies(body, spool):
    with start_program(body, spool) as program:
        output = program.stdout.read()
    assert program.returncode == -signal.SIGKILL
    return output


def query(spool, sql):
    with closing(sqlite3.connect(spool)) as connection, connection:
        return connection.execute(sql).fetchall()


def count_rows(spool):
    return query(spool, "SELECT count(*) FROM messages")[0][0]


def outage():
    handler = FakeHandler()
    handler.raise_error(times=None)
    return handler


async def leave_behind(spool, payloads, channel="events", *, codec=None, **options):
    handler = outage()
    handler.codec = codec
    sender = make_sender(handler, spool=spool)
    for payload in payloads:
        sender.enqueue(payload, channel, **options)
    await sender.aclose(timeout=0)


async def what_a_new_start_sends(spool, **settings):
    sink = FakeHandler()
    async with make_sender(sink, spool=spool, ordered=True, **settings) as sender:
        assert await sender.wait_for_idle(timeout=30)
    return sink
