"""The worker processes of one queue."""

import asyncio
import json
import signal
import sys
import time
from asyncio.subprocess import PIPE
from contextlib import contextmanager, suppress
from pathlib import Path

WORKERS = 3


class Fleet:
    """Owns the processes. It replaces each that dies, and notes what they say in the history."""

    def __init__(self, history, log, **options):
        self._history = history
        self._log = log
        self._options = options
        self._processes = []
        self._doomed = set()  # Their deaths are part of the plan.
        self._is_stopping = False
        self.heard_at = time.monotonic()

    async def __aenter__(self):
        self._keepers = [asyncio.create_task(self._keep_one_running()) for _ in range(WORKERS)]
        return self

    async def __aexit__(self, *_):
        self._is_stopping = True
        for process in self._processes:
            self.kill(process)
        await asyncio.gather(*self._keepers)

    def busy(self):
        """The processes that are in a handler now."""
        running = self._history.running
        return [process for process in self._processes if running[process].total()]

    def kill(self, process):
        self._doomed.add(process)
        _send(process, signal.SIGKILL)

    @contextmanager
    def paused(self, process):
        _send(process, signal.SIGSTOP)
        try:
            yield
        finally:
            _send(process, signal.SIGCONT)

    async def stop(self, patience):
        """Ask each to finish its work. One that does not in time counts as a hang."""
        self._is_stopping = True
        for process in self._processes:
            _send(process, signal.SIGTERM)
        _, late = await asyncio.wait(self._keepers, timeout=patience)
        self._history.hangs += len(late)

    async def _keep_one_running(self):
        command = (sys.executable, "-m", "campaign.workers.program", json.dumps(self._options))
        while not self._is_stopping:
            process = await asyncio.create_subprocess_exec(
                *command, stdout=PIPE, stderr=self._log, cwd=Path(__file__).parents[2]
            )
            self._processes.append(process)
            if self._is_stopping:
                self.kill(process)
            await self._listen(process)
            status = await process.wait()
            self._processes.remove(process)
            print(f"Worker {process.pid} ended with status {status}.", file=self._log)
            # SIGTERM itself ends a process that has yet to start its worker.
            has_obeyed = self._is_stopping and status in (0, -signal.SIGTERM)
            self._history.crashes += not (has_obeyed or process in self._doomed)

    async def _listen(self, process):
        async for line in process.stdout:
            self.heard_at = time.monotonic()
            match json.loads(line):
                case ["dying"]:
                    self._doomed.add(process)
                case event, number:
                    self._history.hear(process, event, number)


def _send(process, number):
    with suppress(ProcessLookupError):
        process.send_signal(number)
