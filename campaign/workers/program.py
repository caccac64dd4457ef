"""The program under test: one worker with a batch handler and two jobs. It reports each run."""

import asyncio
import json
import logging
import os
import signal
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from batchsender import GlobalMessageHandler, RetryPolicy
from batchsender.jobs import Jobs
from batchsender.queues import WorkerSettings, open_queue

from ..pipe import tell

BATCHES, JOBS = CHANNELS = ("batches", "jobs")
#: The kinds of message that can never succeed. The healthy kinds are "quick" and "slow".
BAD_KINDS = ("fails", "raises", "kills")
STEP_SECONDS = 0.01
SLOW_LEASES = 2  # A slow message needs its lease renewed, and outlasts a pause.


class Program:
    """The downstream service is down for as long as `outage_file` exists."""

    def __init__(self, queue, lease, outage_file):
        self._lease = lease
        self._outage_file = Path(outage_file)
        self.jobs = Jobs(queue, channels={JOBS: 1})
        self.async_job = self.jobs.job(self._run_async, name="async")
        self.plain_job = self.jobs.job(self._run_plain, name="plain")

    def worker(self):
        retry = RetryPolicy(initial_delay=self._lease / 100, max_delay=self._lease / 10)
        worker = self.jobs.worker(WorkerSettings(lease=self._lease, retry=retry))
        worker.add_message_handler(GlobalMessageHandler(self._handle_batch), BATCHES)
        return worker

    async def _handle_batch(self, messages):
        with ExitStack() as stack:
            for message in messages:
                stack.enter_context(_running(message.payload["number"]))
            kinds = {message.payload["kind"] for message in messages}
            for seconds in self._steps(kinds):
                await asyncio.sleep(seconds)
            self._call_downstream(kinds - {"fails"})
            failed = [message for message in messages if message.payload["kind"] == "fails"]
            for message in messages:
                if message.payload["kind"] != "fails":
                    tell("done", message.payload["number"])
            return failed

    async def _run_async(self, number: int, kind: str):
        with _running(number):
            for seconds in self._steps({kind}):
                await asyncio.sleep(seconds)
            self._call_downstream({kind})
            tell("done", number)

    def _run_plain(self, number: int, kind: str):
        with _running(number):
            for seconds in self._steps({kind}):
                time.sleep(seconds)
            self._call_downstream({kind})
            tell("done", number)

    def _steps(self, kinds):
        """Work is many short sleeps, because one long sleep would go on through SIGSTOP."""
        count = round(SLOW_LEASES * self._lease / STEP_SECONDS) if "slow" in kinds else 1
        return [STEP_SECONDS] * count

    def _call_downstream(self, kinds):
        if "kills" in kinds:
            tell("dying")
            os.kill(os.getpid(), signal.SIGKILL)
        if self._outage_file.exists():
            raise ConnectionError("the downstream service is down")
        if kinds & {"fails", "raises"}:
            raise ValueError("a bad message")


@contextmanager
def _running(number):
    tell("began", number)
    try:
        yield
    finally:
        tell("ended", number)


async def main(url, options, lease, outage_file):
    logging.basicConfig(
        level=logging.WARNING, format="%(asctime)s %(process)d %(name)s: %(message)s"
    )
    async with open_queue(url, **options) as queue:
        await Program(queue, lease, outage_file).worker().run()


if __name__ == "__main__":
    asyncio.run(main(**json.loads(sys.argv[1])))
