import anyio

from batchsender import RetryPolicy
from batchsender.queues import WorkerSettings


async def work(jobs, *, queue=None, **settings):
    """Run a worker until nothing is pending or in progress."""
    retry = RetryPolicy(initial_delay=0.001, max_delay=0.001)
    worker = jobs.worker(WorkerSettings(retry=retry, **settings), queue=queue)

    async def stop_when_idle():
        with anyio.fail_after(30):
            calm = 0
            while calm < 2:  # a chain can move on between the looks at two channels
                await anyio.sleep(0.01)
                lengths = [await worker.queue.length(channel) for channel in jobs.channels]
                calm = 0 if any(each.pending or each.in_progress for each in lengths) else calm + 1
        worker.stop()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stop_when_idle)
        await worker.run()


async def errors(jobs, channel="default"):
    return [each.last_error for each in await jobs.queue.peek(channel, "failed", 0, 100)]


def stored(name, **args):
    """A job's payload, for a test in virtual time, where no dispatch can wait for a thread."""
    return {"version": 1, "job": name, "args": args, "transaction_id": "t"}
