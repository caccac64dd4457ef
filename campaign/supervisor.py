"""Starts and kills the producer, and keeps what it says where no kill can reach."""

import asyncio
import json
import sys
from asyncio.subprocess import PIPE
from pathlib import Path
from typing import NamedTuple

from .audit import Record
from .channels import CHANNELS


class Status(NamedTuple):
    """One channel, as the running producer sees it."""

    sent: int = 0
    pending: int = 0
    retried: int = 0
    is_blocked: bool = False


class Supervisor:
    def __init__(self, log, **options):
        self._log = log
        self._options = options
        self.records = {channel.name: Record() for channel in CHANNELS}
        self.status = dict.fromkeys(self.records, Status())
        self.backlogs = []  # one for each reading of the status
        self.sent = self.retried = 0  # over all of the producer's lives

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.kill()

    async def start(self):
        # No number is offered twice, so every duplicate is the sender's own.
        first_numbers = {name: record.offered for name, record in self.records.items()}
        options = json.dumps({**self._options, "first_numbers": first_numbers})
        command = (sys.executable, "-m", "campaign.producer", options)
        with open(self._log, "ab") as log:
            self._process = await asyncio.create_subprocess_exec(
                *command, stdout=PIPE, stderr=log, cwd=Path(__file__).parents[1]
            )
        self.status = dict.fromkeys(self.records, Status())
        self._listening = asyncio.create_task(self._listen())

    async def kill(self):
        if self._process.returncode is None:
            self._process.kill()
        await self._listening

    def ask_to_finish(self):
        self._process.terminate()

    @property
    def exit_status(self):
        return self._process.returncode

    @property
    def accepted(self):
        return sum(len(record.accepted) for record in self.records.values())

    async def _listen(self):
        async for line in self._process.stdout:
            match json.loads(line):
                case "offered", name, end:
                    self.records[name].offered = end
                case "accepted", name, first, end:
                    self.records[name].accepted.update(range(first, end))
                case "given_up", name, count:
                    self.records[name].given_up += count
                case "status", channels:
                    self._read_status(channels)
        await self._process.wait()

    def _read_status(self, channels):
        for name, values in channels.items():
            old, new = self.status[name], Status(*values)
            self.sent += new.sent - old.sent
            self.retried += new.retried - old.retried
            self.status[name] = new
        self.backlogs.append(sum(status.pending for status in self.status.values()))
