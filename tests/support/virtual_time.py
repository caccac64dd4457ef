"""An asyncio loop whose clock jumps to the next timer whenever it would otherwise sleep."""

import asyncio
import random
import selectors
import time
from contextlib import contextmanager
from unittest import mock

import anyio


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        events = super().select(None if timeout is None else 0)
        if not events and timeout:
            self.now += timeout
        return events


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._jumping = _JumpingSelector()
        super().__init__(self._jumping)

    def time(self):
        return self._jumping.now


@contextmanager
def unix_time_following_the_loop(monkeypatch):
    """A queue's times are Unix times, so those must follow a virtual clock too."""
    real, began = time.time(), anyio.current_time()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: real + anyio.current_time() - began)
        yield


def run_repeatably(main, seed=0):
    """Run a coroutine in virtual time, with the sender's clock and its jitter fixed by the seed."""
    seeds, new_random = random.Random(seed), random.Random
    with (
        asyncio.Runner(loop_factory=VirtualTimeLoop) as runner,
        mock.patch("random.Random", lambda x=None: new_random(seeds.random() if x is None else x)),
        mock.patch("time.monotonic", runner.get_loop().time),
        mock.patch("time.time", lambda: 1e9 + runner.get_loop().time()),
    ):
        return runner.run(main)
