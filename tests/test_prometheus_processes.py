"""Totals over several processes, by prometheus-client's own recipe."""

import os
import signal
import sys
import textwrap
import time

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families

from batchsender import ConfigurationError
from batchsender.prometheus import register

from .support.gunicorn import Gunicorn
from .support.helpers import make_sender, run_program
from .support.processes import Server, free_ports

PRELUDE = """
import asyncio, os, sys, time
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from batchsender import BlockingSender, GlobalMessageHandler, QueueMessageSender, SenderSettings
from batchsender.prometheus import publisher, register, unregister

def make(kind=QueueMessageSender):
    sender = kind(SenderSettings(linger=600))
    sender.add_message_handler(GlobalMessageHandler(lambda batch: None))
    register(sender)
    return sender

def scrape():
    registry = CollectorRegistry()
    MultiProcessCollector(registry)
    return generate_latest(registry).decode()
"""
OFTEN, NEVER = 0.05, 600


def program(source, interval):
    return f"{PRELUDE}\npublisher.INTERVAL_SECONDS = {interval}\n{textwrap.dedent(source)}"


def figures(text):
    """By short name, channel and bucket, as in "messages_sent_total orders"."""
    found = {}
    for metric in text_string_to_metric_families(text):
        for name, labels, value, *_ in metric.samples:
            if name.startswith("batchsender_"):
                assert labels.pop("sender") == "default"
                key = " ".join([name.removeprefix("batchsender_"), *sorted(labels.values())])
                assert key not in found, f"{key} is there twice"
                found[key] = value
    return found


class Folder:
    def __init__(self, path):
        path.mkdir()
        self.path = path
        self.env = {**os.environ, "PROMETHEUS_MULTIPROC_DIR": str(path)}

    def run(self, source, interval=NEVER):
        return run_program(program(source, interval), env=self.env)

    def scrape(self):
        registry = CollectorRegistry()
        MultiProcessCollector(registry, self.path)
        return generate_latest(registry).decode()


class Scraper:
    """Checks at every scrape that nothing but a gauge has gone down."""

    def __init__(self, scrape):
        self.scrape = scrape
        self.latest = {}

    def wait_for(self, expected):
        deadline = time.monotonic() + 30
        while True:
            earlier, self.latest = self.latest, figures(self.scrape())
            for key, value in earlier.items():
                if key.split()[0].endswith(("_total", "_bucket", "_count", "_sum")):
                    assert self.latest[key] >= value, key
            found = {key: self.latest.get(key) for key in expected}
            if found == expected:
                return
            assert time.monotonic() < deadline, found
            time.sleep(0.02)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "metrics")


SERVICE = """
    sender = make(BlockingSender)
    sender.enqueue("at import", "boot")
    sender.flush()

    def work():
        sender.enqueue_many(range(5), "orders")
        sender.flush()
        sender.enqueue("lingers until the exit", "held")

    def app(environ, start_response):
        start_response("200 OK", [])
        return [scrape().encode()]
"""
CONFIG = """
    def post_worker_init(worker):
        import service
        service.work()
"""


@pytest.mark.parametrize("options", [[], ["--preload"]], ids=["plain", "preload"])
def test_one_scrape_of_gunicorn_has_the_totals_as_workers_come_and_go(tmp_path, folder, options):
    def totals(*, started, drained, alive):
        return {
            "messages_sent_total boot": 1 if options else started,
            "messages_sent_total orders": 5 * started,
            "batch_size_messages_sum orders": 5 * started,
            "batch_size_messages_count orders": started,
            "messages_enqueued_total held": started,
            "messages_sent_total held": drained,
            "pending_messages held": alive,
        }

    source, arguments = program(SERVICE, OFTEN), ["--workers=3", *options]
    with Gunicorn(tmp_path, source, *arguments, config=CONFIG, env=folder.env) as server:
        scraper = Scraper(lambda: server.request("GET", "/metrics").text)
        scraper.wait_for(totals(started=3, drained=0, alive=3))

        scraper.scrape = folder.scrape  # a request could reach the worker that is about to end
        os.kill(server.worker_pids[0], signal.SIGTERM)
        scraper.wait_for(totals(started=4, drained=1, alive=3))
        os.kill(server.worker_pids[1], signal.SIGKILL)
        scraper.wait_for(totals(started=5, drained=1, alive=3))
        server.stop()
    scraper.wait_for(totals(started=5, drained=4, alive=None))


def test_what_a_blocking_sender_drains_after_the_last_exit_hook_is_counted(folder):
    folder.run("""
        import atexit

        atexit.register(lambda: sender.enqueue_many(range(7), "orders"))
        sender = make(BlockingSender)
        sender.start()
    """)
    assert figures(folder.scrape())["messages_sent_total orders"] == 7


def test_what_a_child_of_multiprocessing_drains_is_counted_though_it_skips_exit_hooks(folder):
    folder.run("""
        from multiprocessing import get_context

        sender = make(BlockingSender)
        get_context("fork").Process(target=sender.enqueue_many, args=(range(7), "orders")).start()
    """)
    assert figures(folder.scrape())["messages_sent_total orders"] == 7


def test_a_child_that_is_terminated_as_it_ends_still_leaves_its_counts(folder):
    folder.run("""
        from multiprocessing import get_context

        class TerminatedWhileRead:
            name, signals = "default", [15]
            def stats(self):
                if self.signals:
                    os.kill(os.getpid(), self.signals.pop())
                    time.sleep(0.2)
                return sender.stats()

        def child():
            register(TerminatedWhileRead())
            sender.enqueue_many(range(7), "orders")

        sender = BlockingSender()
        sender.add_message_handler(GlobalMessageHandler(lambda batch: None))
        get_context("fork").Process(target=child).start()
    """)
    assert figures(folder.scrape()).get("messages_sent_total orders") == 7


def test_what_uvicorn_drains_is_counted_though_it_ends_by_a_signal(tmp_path, folder):
    source = """
        import uvicorn
        from starlette.applications import Starlette

        sender = make()
        sender.enqueue_many(range(7), "orders")
        uvicorn.run(Starlette(lifespan=sender.lifespan), port=int(sys.argv[1]))
    """
    [port] = free_ports(1)
    command = [sys.executable, "-c", program(source, NEVER), str(port)]
    server = Server(command, port, tmp_path / "log", env=folder.env)
    try:
        server.process.terminate()
        assert server.process.wait(timeout=30) == -signal.SIGTERM
    finally:
        server.kill()
    assert figures(folder.scrape())["messages_sent_total orders"] == 7


def test_the_files_hold_the_same_metrics_as_a_process_shows_alone(folder):
    alone, shared = folder.run("""
        async def main():
            async with make() as sender:
                sender.enqueue_many(range(7), "orders")
                sender.enqueue(1, 'an "odd"\\n \\ud800 name')
        asyncio.run(main())
        print(generate_latest(REGISTRY).decode(), scrape(), sep="=====")
    """).stdout.split("=====")
    assert figures(shared)["messages_sent_total orders"] == 7
    assert figures(shared) == figures(alone)
    assert {line for line in shared.splitlines() if "#" in line} <= set(alone.splitlines())


def test_ages_combine_as_a_maximum_and_a_killed_process_leaves_only_its_counts(folder):
    output = folder.run(
        """
        from msgspec.structs import replace

        class Aged:
            name, age = "default", 30
            def stats(self):
                stats = sender.stats()
                aged = lambda series: replace(series, oldest_pending_seconds=self.age)
                return replace(stats, series={k: aged(s) for k, s in stats.series.items()})

        def show_at(age):
            while f'seconds{{channel="orders",sender="default"}} {age}' not in (text := scrape()):
                time.sleep(0.01)
            print(text, end="=====")

        sender = QueueMessageSender()
        sender.add_message_handler(GlobalMessageHandler(print))
        sender.enqueue(1, "orders")
        register(Aged())
        show_at(30)
        if (child := os.fork()) == 0:
            Aged.age = 40
            sender.enqueue_many(range(10), "orders")
            time.sleep(60)
            os._exit(1)
        try:
            show_at(40)
        finally:
            os.kill(child, 9)
        show_at(30)
        """,
        OFTEN,
    )
    after = figures(output.stdout.split("=====")[2])
    assert (after["messages_enqueued_total orders"], after["pending_messages orders"]) == (11, 1)


def test_a_registry_that_also_reads_the_files_shows_each_figure_once(folder):
    output = folder.run("""
        sender = make()
        sender.enqueue(1, "orders")
        register(sender, CollectorRegistry())
        asyncio.run(sender.aclose())
        MultiProcessCollector(REGISTRY)
        print(generate_latest(REGISTRY).decode())
    """)
    assert figures(output.stdout)["messages_sent_total orders"] == 1


def test_unregister_keeps_the_counts_and_registering_again_does_not_repeat_them(folder):
    output = folder.run("""
        sender = make()
        sender.enqueue_many(range(3), "orders")
        unregister(sender)
        print(scrape())
        register(sender)
        sender.enqueue(1, "orders")
    """)
    between = figures(output.stdout)
    assert between["messages_enqueued_total orders"] == 3
    assert not between.get("pending_messages orders")
    assert figures(folder.scrape())["messages_enqueued_total orders"] == 4


def test_processes_that_follow_one_another_share_their_files(folder):
    folder.run("""
        sender = make()
        for _ in range(5):
            if os.fork() == 0:
                sender.enqueue(1, "orders")
                asyncio.run(sender.aclose())
                os._exit(0)
            os.wait()
    """)
    assert figures(folder.scrape())["messages_sent_total orders"] == 5
    assert len(list(folder.path.glob("*.db"))) == 2


def test_a_directory_that_goes_away_is_logged_once_and_used_again_when_it_is_back(folder):
    output = folder.run("""
        import shutil

        async def send_one():
            async with sender:
                sender.enqueue(1, "orders")

        sender = make()
        asyncio.run(send_one())
        shutil.rmtree(os.environ["PROMETHEUS_MULTIPROC_DIR"])
        asyncio.run(send_one())
        asyncio.run(send_one())
        os.mkdir(os.environ["PROMETHEUS_MULTIPROC_DIR"])
    """)
    assert output.stderr.count("Cannot write metrics") == 1
    assert figures(folder.scrape())["messages_sent_total orders"] == 2


def test_a_missing_directory_is_refused(sink, tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path / "missing"))
    with pytest.raises(ConfigurationError, match=r"missing' is not a directory; create it"):
        register(make_sender(sink), CollectorRegistry())


def test_workers_in_two_processes_show_one_backlog_until_neither_knows_it(folder):
    folder.run(
        """
        from batchsender.queues import Worker, open_queue

        def read(name):
            registry = CollectorRegistry()
            MultiProcessCollector(registry)
            labels = {"worker": "worker", "channel": "a"}
            return registry.get_sample_value(f"batchsender_{name}", labels)

        async def until(name, value):
            async with asyncio.timeout(30):
                while read(name) != value:
                    await asyncio.sleep(0.02)

        async def main():
            queue = open_queue("memory://")
            await queue.publish(range(7), "a", delay=600)
            await queue.publish([1], "a")
            worker = Worker(queue)
            worker.add_message_handler(GlobalMessageHandler(lambda batch: None), "a")
            task = asyncio.create_task(worker.run())
            await asyncio.sleep(0.1)
            register(worker)
            await until("worker_messages_handled_total", 2)
            await until("queue_pending_messages", 7)
            await asyncio.sleep(0.4)  # By now both have read it.
            if child:
                assert read("queue_pending_messages") == 7
                os.kill(child, 9)
                os.waitpid(child, 0)
                worker.stop()
                await until("queue_pending_messages", None)
                assert read("worker_messages_handled_total") == 2
            await asyncio.wait_for(task, 30)

        child = os.fork()
        asyncio.run(main())
        """,
        OFTEN,
    )
