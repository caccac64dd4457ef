"""A forked child starts empty, and each message arrives once."""

import json
from pathlib import Path

import pytest

from ..support.gunicorn import Gunicorn
from ..support.scripts import FORK_WITHOUT_HOOKS, PRELUDE, Script

EXAMPLES = Path(__file__).parents[2] / "examples"

FORKING = f"""{PRELUDE}{FORK_WITHOUT_HOOKS}
def in_a_child(work):
    if (pid := os.fork()) == 0:
        signal.alarm(30)  # a deadlocked child must not outlive the test
        work()
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0
"""


def test_a_child_starts_empty_and_sends_only_its_own(tmp_path):
    source = """
        def child():
            assert (sender.enqueued_message_count, sender.pending_message_count) == (0, 0)
            assert threading.active_count() == 1
            cached_enqueue(5, "events")
            in_a_child(lambda: enqueue(sender, range(6, 10)))

        sender = make()
        cached_enqueue = sender.enqueue
        enqueue(sender, range(5))
        in_a_child(child)
        assert sender.pending_message_count == 5
    """
    Script(tmp_path, source, before=FORKING).delivered_quietly(range(10))


def test_forks_while_another_thread_enqueues_and_the_loop_is_busy(tmp_path):
    source = """
        def produce():
            for number in range(50, 20_050):
                sender.put(number, "events")
                if number % 2000 == 0:
                    time.sleep(0.05)

        async def write_on_the_loop(messages):
            write(messages)

        sender = make(write_on_the_loop, linger=0, requests_per_worker=5, max_pending=100)
        threading.Thread(target=produce).start()
        for start in range(0, 50, 5):
            in_a_child(lambda: enqueue(sender, range(start, start + 5)))
    """
    Script(tmp_path, source, before=FORKING).delivered_quietly(range(20_050))


def test_a_fork_waits_for_an_import_that_the_loop_has_begun(tmp_path):
    (tmp_path / "client.py").write_text(
        "import __main__ as m; m.is_importing.set(); m.time.sleep(0.3); write = m.write"
    )
    source = """
        async def import_and_write(messages):
            import client
            client.write(messages)

        sender, is_importing = make(import_and_write, linger=0), threading.Event()
        enqueue(sender, range(5))
        is_importing.wait()
        in_a_child(lambda: enqueue(sender, range(5, 10)))
    """
    Script(tmp_path, source, before=FORKING).delivered_quietly(range(10))


@pytest.mark.parametrize("end", ["sys.exit", "lambda: os._exit(0)"])
def test_a_child_without_hooks_sends_only_its_own(tmp_path, end):
    source = f"""
        def from_many_threads():
            threads = [threading.Thread(target=enqueue, args=[sender, [n]]) for n in range(3, 9)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()

        def reads_first():
            assert sender.pending_message_count == 0
            sender.put(9, "events")

        sender = make()
        sender.send(0, "events")  # This leaves an idle worker thread, which no child has.
        enqueue(sender, [1, 2])
        for work in (from_many_threads, reads_first, lambda: None):
            in_a_child_without_hooks(work, {end})
    """
    Script(tmp_path, source, before=FORKING).delivered_quietly(range(10))


def test_a_sender_that_a_child_without_hooks_makes_is_not_emptied_later(tmp_path):
    source = """
        def child():
            enqueue(make(), range(1, 5))
            enqueue(inherited, range(5, 10))

        inherited = make()
        inherited.send(0, "events")
        in_a_child_without_hooks(child)
    """
    Script(tmp_path, source, before=FORKING).delivered_quietly(range(10))


def test_children_without_hooks_have_their_own_ids_and_connections(tmp_path, rabbitmq):
    source = """
        from batchsender.handlers.rabbitmq import RabbitMQHandler

        def send():
            sender.send(Message("a", "events").id, sys.argv[2])

        sender = make(RabbitMQHandler(sys.argv[1]))
        send()
        in_a_child_without_hooks(send)
        in_a_child_without_hooks(send)
        send()
    """
    queue = rabbitmq.declare()
    Script(tmp_path, source, rabbitmq.url, queue, before=FORKING).delivered_quietly([])
    ids = rabbitmq.bodies(queue)
    assert len(ids) == len(set(ids)) == 4


def test_children_without_hooks_add_their_own_counts_to_the_metrics(tmp_path):
    source = """
        from prometheus_client import CollectorRegistry
        from prometheus_client.multiprocess import MultiProcessCollector
        from batchsender.prometheus import publisher, register

        publisher.INTERVAL_SECONDS = 600
        sender = make()
        register(sender)
        enqueue(sender, range(4))
        sender.close()
        in_a_child_without_hooks(lambda: enqueue(sender, range(4, 10)))
        in_a_child_without_hooks(lambda: None, sys.exit)
        MultiProcessCollector(registry := CollectorRegistry())
        labels = {"sender": "default", "channel": "events"}
        assert registry.get_sample_value("batchsender_messages_sent_total", labels) == 10
    """
    folder = {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    Script(tmp_path, source, before=FORKING, **folder).delivered_quietly(range(10))


@pytest.mark.parametrize("threads", [1, 4])
def test_the_flask_service_loses_nothing_as_gunicorn_recycles_and_stops_workers(
    tmp_path, rabbitmq, threads
):
    for queue in ("clicks", "orders"):  # other examples use them too
        rabbitmq.drain(rabbitmq.declare(queue))
    # The master has a connection and a pending message as it forks.
    source = """
        from flask_service import app, sender
        sender.send({"n": -1}, "clicks")
        sender.enqueue({"n": -2}, "clicks")
    """
    # With a long linger, events are certain to be waiting whenever a worker ends.
    environment = {"AMQP_URL": rabbitmq.url, "BATCHSENDER_LINGER": "600"}
    options = ["--preload", "--workers=2", f"--threads={threads}", "--max-requests=10"]
    with Gunicorn(tmp_path, source, *options, f"--pythonpath={EXAMPLES}", env=environment) as web:
        assert web.request("GET", "/ready").status_code == 204
        for number in range(18):
            for path in ("/clicks", "/orders"):
                assert web.request("POST", path, json={"n": number}).status_code == 202
        web.stop()

    assert len(web.worker_pids) > 2
    assert "Traceback" not in web.log
    clicks, orders = (
        sorted(json.loads(body)["n"] for body in rabbitmq.bodies(queue))
        for queue in ("clicks", "orders")
    )
    assert (clicks, orders) == (list(range(-2, 18)), list(range(18)))


def test_a_child_without_hooks_keeps_its_spool_when_the_parent_closes(tmp_path):
    source = """
        def fail(messages):
            raise ConnectionError

        sender = make(fail, spool="events.db")
        sender.put(0, "events")
        has_put, has_closed = os.pipe(), os.pipe()
        if fork_without_hooks() == 0:
            sender.put(1, "events")
            os.write(has_put[1], b".")
            os.read(has_closed[0], 1)
            sender.put(2, "events")
            signal.raise_signal(signal.SIGKILL)
        os.read(has_put[0], 1)
        sender.close(0)
        os.write(has_closed[1], b".")
        os.wait()
    """
    assert Script(tmp_path, source, before=FORKING).status == 0
    Script(tmp_path, "assert make(spool='events.db').flush(30)").delivered_quietly(range(3))
