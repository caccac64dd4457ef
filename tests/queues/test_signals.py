import asyncio
import signal
import subprocess
import sys

import pytest

from batchsender.queues import open_queue

from ..support.helpers import run_program

PROGRAM = """
import asyncio, signal, sys
from batchsender import GlobalMessageHandler
from batchsender.queues import Worker, open_queue

def blocks(messages):
    print("began", flush=True)
    sys.stdin.readline()

async def main():
    worker = Worker(open_queue(sys.argv[1]))
    worker.add_message_handler(GlobalMessageHandler(blocks))
    if "own" in sys.argv:
        signal.signal(signal.SIGTERM, lambda *_: print("heard", flush=True))
    print(await worker.run(), flush=True)

asyncio.run(main())
"""


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/queue.db"


def on(url, request):
    async def ask():
        async with open_queue(url) as queue:
            return await request(queue)

    return asyncio.run(ask())


@pytest.fixture
def start(url):
    def start(*arguments):
        on(url, lambda queue: queue.publish(["a"], "events"))
        command = [sys.executable, "-c", PROGRAM, url, *arguments]
        started.append(subprocess.Popen(command, stdin=-1, stdout=-1, text=True))
        assert started[0].stdout.readline() == "began\n"
        return started[0]

    started = []
    yield start
    with started[0] as worker:
        worker.kill()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_the_work_in_hand(url, start, number):
    worker = start()
    worker.send_signal(number)
    with pytest.raises(subprocess.TimeoutExpired):
        worker.wait(0.3)
    assert worker.communicate("\n")[0] == "signal\n"
    assert on(url, lambda queue: queue.channels()) == []


def test_a_second_signal_releases_it_and_the_program_hears_both(url, start):
    worker = start("own")
    for _ in range(2):
        worker.terminate()
        assert worker.stdout.readline() == "heard\n"
    assert worker.stdout.readline() == "signal\n"
    assert [each.attempts for each in on(url, lambda queue: queue.peek("events"))] == [0]


def test_a_process_that_a_handler_forks_can_be_terminated():
    program = """
        import asyncio, multiprocessing, time
        from batchsender import GlobalMessageHandler
        from batchsender.queues import Worker, WorkerSettings, open_queue

        context = multiprocessing.get_context("fork")

        def wait(has_begun):
            has_begun.set()
            time.sleep(5)

        async def forks(messages):
            child = context.Process(target=wait, args=[has_begun := context.Event()])
            child.start()
            has_begun.wait()
            child.terminate()
            child.join()
            print(child.exitcode)

        async def main():
            worker = Worker(open_queue("memory://"), WorkerSettings(max_messages=1))
            worker.add_message_handler(GlobalMessageHandler(forks))
            await worker.queue.publish(["a"], "events")
            await worker.run()

        asyncio.run(main())
    """
    assert run_program(program).stdout == f"{-signal.SIGTERM}\n"
