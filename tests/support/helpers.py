"""Small things that many tests share."""

import asyncio
import subprocess
import sys
import textwrap

import anyio
import pytest

from batchsender import CustomMessageHandler, QueueMessageSender, SenderSettings

from .virtual_time import VirtualTimeLoop


def backends(*names):
    return pytest.mark.parametrize("anyio_backend", names, indirect=True)


real_time = backends("asyncio", "uvloop", "trio")
asyncio_only = backends("virtual-asyncio")


def backend_options(name):
    import trio.testing
    import uvloop

    return {
        "virtual-asyncio": ("asyncio", {"loop_factory": VirtualTimeLoop}),
        "virtual-trio": ("trio", {"clock": trio.testing.MockClock(autojump_threshold=0)}),
        "asyncio": ("asyncio", {"loop_factory": asyncio.new_event_loop}),
        "uvloop": ("asyncio", {"loop_factory": uvloop.new_event_loop}),
        "trio": ("trio", {}),
    }[name]


def make_sender(handler, *, on_failure=None, ordered=False, spool=None, **settings):
    """A sender for every channel. A bare function becomes a CustomMessageHandler."""
    sender = QueueMessageSender(SenderSettings(**settings), on_failure=on_failure, spool=spool)
    if not hasattr(handler, "send_batch"):
        handler = CustomMessageHandler(handler)
    sender.add_message_handler(handler, ordered=ordered)
    return sender


def payloads(messages):
    return [message.payload for message in messages]


async def let_it_run():
    await anyio.sleep(0.001)


async def until(condition, timeout=20):
    with anyio.fail_after(timeout):
        while not condition():
            await anyio.sleep(0.01)


class Stopwatch:
    def __init__(self):
        self._start = anyio.current_time()

    @property
    def seconds(self):
        return anyio.current_time() - self._start


def run_program(source, *args, python=sys.executable, timeout=60, **options):
    result = subprocess.run(
        [python, "-c", textwrap.dedent(source), *args],
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert result.returncode == 0, result.stderr
    return result
