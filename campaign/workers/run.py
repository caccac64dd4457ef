"""Puts the parts together for each driver."""

import asyncio
import logging
import time
from contextlib import AsyncExitStack

from batchsender.queues import QueueError, open_queue
from tests.support.proxy import Proxy
from tests.support.queue_services import EMULATED, new_service

from .audit import History, audit, examples
from .conductor import Conductor
from .fleet import Fleet
from .program import CHANNELS, Program
from .traffic import Traffic

DRIVERS_AT_ONCE = 2  # Most of a run is waiting.
RATE, EMULATED_RATE = 200, 20  # messages a second


async def run_all(arguments, folder):
    """Return each driver's audit, and the reasons why any has none."""
    logging.basicConfig(filename=folder / "campaign.log", format="%(asctime)s %(message)s")
    places, audits, errors = asyncio.Semaphore(DRIVERS_AT_ONCE), {}, []

    async def run_in_turn(driver):
        async with places:
            began = time.monotonic()
            try:
                history = await run_one(driver, arguments, folder)
            except QueueError as error:
                errors.append(f"{driver} could not be audited: {error}")
                return
        audits[driver] = audit(history)
        print(f"{driver} took {time.monotonic() - began:.0f} s.", flush=True)
        for line in examples(history):
            print(f"  {line}", flush=True)

    async with asyncio.TaskGroup() as tasks:
        for driver in dict.fromkeys(arguments.drivers):
            tasks.create_task(run_in_turn(driver))
    return {driver: audits[driver] for driver in arguments.drivers if driver in audits}, errors


async def run_one(driver, arguments, folder):
    history, lease = History(), arguments.lease
    outage_file = folder / f"{driver}.outage"
    async with AsyncExitStack() as stack:
        log = stack.enter_context((folder / f"{driver}.log").open("a", buffering=1))
        service = await _start(driver, stack)
        proxy = await stack.enter_async_context(Proxy(service.port)) if service.port else None
        queue = await stack.enter_async_context(open_queue(service.url, **service.options))
        program = Program(queue, lease, outage_file)
        stack.push_async_callback(asyncio.to_thread, program.jobs.close)
        rate = EMULATED_RATE if driver in EMULATED else RATE
        traffic = Traffic(history, queue, program, lease, rate)
        await traffic.publish_the_bad()

        async with Fleet(
            history,
            log,
            url=service.url_through(proxy.port) if proxy else service.url,
            options=service.options,
            lease=lease,
            outage_file=str(outage_file),
        ) as fleet:
            conductor = Conductor(history, fleet, service, proxy, outage_file, log, arguments)
            stop = asyncio.Event()
            async with asyncio.TaskGroup() as tasks:
                for channel in CHANNELS:
                    tasks.create_task(traffic.keep_publishing(channel, stop))
                await conductor.inflict_faults()
                stop.set()
            await conductor.wait_for_the_end(traffic)
            await fleet.stop(arguments.patience)
        await traffic.read_back()
    return history


async def _start(driver, stack):
    """In a thread, since the other driver's proxy must go on. An interrupt waits for it."""
    starting = asyncio.create_task(asyncio.to_thread(stack.enter_context, new_service(driver)))
    try:
        return await asyncio.shield(starting)
    finally:
        await asyncio.wait([starting])
