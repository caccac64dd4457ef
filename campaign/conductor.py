"""Strikes with each fault in turn, heals it, and then demands progress."""

import asyncio
import time
from contextlib import asynccontextmanager


class Stopped(Exception):
    """The producer hung or crashed, so the campaign cannot go on."""


class Conductor:
    def __init__(self, producer, broker, amqp_proxy, kinesis_proxy, patience):
        self._producer = producer
        self._broker = broker
        self._amqp_proxy = amqp_proxy
        self._kinesis_proxy = kinesis_proxy
        self._patience = patience

    async def run(self, faults, messages):
        producer = self._producer
        await self._catch_up()
        print(f"{'':4}{'fault':32}{'sent/s before':>14}{'backlog':>9}{'retried':>9}{'seconds':>9}")
        for number, fault in enumerate(faults, 1):
            print(f"{number:3} {fault!s:32}", end="", flush=True)
            print("{:14,.0f}{:9,}{:9,}{:9.1f}".format(*await self._inflict(fault)), flush=True)
        while producer.accepted < messages:
            await self._catch_up()
        producer.ask_to_finish()
        await self._until(
            lambda: producer.exit_status == 0,
            "the producer to finish",
            progress=lambda: producer.sent,
        )

    async def _inflict(self, fault):
        """Return the evidence: the flow before it, and the backlog, retries and time it cost."""
        producer = self._producer
        began, sent = time.monotonic(), producer.sent
        await asyncio.sleep(fault.calm)
        await self._until(lambda: producer.sent > sent, "a message to be sent")
        passing = asyncio.create_task(self._proxy_for(fault.kind).next_batch())
        if not (await asyncio.wait([passing], timeout=self._patience))[0]:
            raise self._hang("a batch to pass the proxy")
        struck, retried, readings = time.monotonic(), producer.retried, len(producer.backlogs)
        rate = (producer.sent - sent) / (struck - began)
        async with self._strike(fault.kind):
            await asyncio.sleep(fault.seconds)
            if fault.meanwhile:
                async with self._strike(fault.meanwhile):
                    pass
        await self._catch_up()
        backlog = max(producer.backlogs[readings:])
        return rate, backlog, producer.retried - retried, time.monotonic() - struck

    def _proxy_for(self, kind):
        return self._kinesis_proxy if kind.endswith("Kinesis") else self._amqp_proxy

    @asynccontextmanager
    async def _strike(self, kind):
        proxy = self._proxy_for(kind)
        match kind:
            case "cut RabbitMQ" | "cut Kinesis":
                proxy.cut()
                yield
            case "stall RabbitMQ" | "stall Kinesis":
                proxy.stall()
                yield
                await self._catch_up()  # by new connections: the old ones are still silent
                proxy.resume()
            case "kill RabbitMQ":
                self._broker.kill()
                yield
                await asyncio.to_thread(self._broker.start)
            case "memory alarm":
                await asyncio.to_thread(self._broker.raise_memory_alarm)
                await self._until(
                    lambda: any(status.is_blocked for status in self._producer.status.values()),
                    "health() to show the block",
                )
                yield
                await asyncio.to_thread(self._broker.clear_memory_alarm)
            case "kill producer":
                await self._producer.kill()
                yield
                await self._producer.start()

    async def _catch_up(self):
        """Wait until each channel has sent more than its present backlog."""
        producer, readings = self._producer, len(self._producer.backlogs)
        await self._until(lambda: len(producer.backlogs) > readings, "the producer's status")
        goals = {name: status.sent + status.pending for name, status in producer.status.items()}

        def behind():
            return {name: s.sent for name, s in producer.status.items() if s.sent <= goals[name]}

        await self._until(lambda: not behind(), "every channel to catch up", progress=behind)

    async def _until(self, condition, what, progress=lambda: None):
        seen, since = progress(), time.monotonic()
        while not condition():
            if self._producer.exit_status is not None:
                raise Stopped(f"the producer ended with status {self._producer.exit_status}")
            if progress() != seen:
                seen, since = progress(), time.monotonic()
            elif time.monotonic() - since > self._patience:
                raise self._hang(what)
            await asyncio.sleep(0.05)

    def _hang(self, what):
        return Stopped(
            f"a hang: no progress for {self._patience} s while waiting for {what}; "
            f"{self._producer.status}"
        )
