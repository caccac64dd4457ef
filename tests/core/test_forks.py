"""The async sender in a forked child. Each test is a program, since pytest should not fork."""

import textwrap

from ..support.helpers import run_program
from ..support.scripts import FORK_WITHOUT_HOOKS

PRELUDE = """
import asyncio, os, sys
from batchsender import *

async def show(messages):
    os.write(1, "".join(f"{message.payload}\\n" for message in messages).encode())

sender = QueueMessageSender(SenderSettings(linger=60))
sender.add_message_handler(GlobalMessageHandler(show))

def in_a_child(work):
    if os.fork() == 0:
        work()
        os._exit(0)
    assert os.wait()[1] == 0

async def send(payload):
    async with sender:
        sender.enqueue(payload, "events")
"""


def lines_of(body):
    return run_program(PRELUDE + textwrap.dedent(body)).stdout.splitlines()


def test_a_child_starts_empty():
    body = """
        sender.enqueue("buffered", "events")
        in_a_child(lambda: asyncio.run(send(f"child saw {sender.enqueued_message_count}")))
        asyncio.run(send("parent"))
    """
    assert lines_of(body) == ["child saw 0", "buffered", "parent"]


def test_the_child_of_a_running_sender_raises_until_it_starts_its_own():
    body = """
        def child():
            try:
                sender.enqueue("swallowed", "events")
            except SenderClosed as error:
                print("fork" in str(error), flush=True)
            asyncio.new_event_loop().run_until_complete(send("child"))

        async def main():
            async with sender:
                sender.enqueue("parent", "events")
                await asyncio.to_thread(in_a_child, child)

        asyncio.run(main())
    """
    assert lines_of(body) == ["True", "child", "parent"]


def test_a_child_without_hooks_starts_empty_and_keeps_what_it_buffers():
    body = """
        def child():
            sender.enqueue("buffered in the child", "other")
            asyncio.run(sender.aclose())

        sender.enqueue("buffered", "events")
        in_a_child_without_hooks(child)
        asyncio.run(sender.aclose())
    """
    lines = lines_of(FORK_WITHOUT_HOOKS + textwrap.dedent(body))
    assert lines == ["buffered in the child", "buffered"]


def test_a_child_that_ends_by_os_exit_says_what_it_loses():
    result = run_program(PRELUDE + "in_a_child(lambda: sender.enqueue('a', 'events'))")
    assert "1 message(s) are lost: the sender was never started" in result.stderr


def test_a_sender_that_exits_unstarted_says_what_it_loses():
    result = run_program(PRELUDE + "sender.enqueue('a', 'events'); in_a_child(sys.exit)")
    assert result.stderr.count("1 message(s) are lost") == 1


def test_a_sender_that_exits_unclosed_says_what_it_loses():
    body = "asyncio.new_event_loop().run_until_complete(sender.start()); sender.enqueue(1, 'a')"
    assert (
        "1 message(s) are lost: the sender was never closed" in run_program(PRELUDE + body).stderr
    )
