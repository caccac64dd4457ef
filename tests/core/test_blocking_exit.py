"""However a program ends, what a BlockingSender accepted arrives or is reported."""

import json
import signal

import pytest

from ..support.scripts import PRELUDE, Script

TEN = list(range(10))

DELIVERING = {
    "a blocking handler": """
        enqueue(make(lambda messages: (time.sleep(0.1), write(messages))))
    """,
    "a handler with an executor": """
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor()
        enqueue(make(lambda messages: pool.submit(write, messages).result()))
    """,
    "a handler whose client is closed by an atexit hook": """
        client = open(1, "w", closefd=False)
        enqueue(make(lambda messages: print(*(m.payload for m in messages), file=client)))
        atexit.register(client.close)
    """,
    "a name resolved after the executors have stopped": """
        async def resolve(messages):
            await asyncio.get_running_loop().getaddrinfo("localhost", 80)
            await asyncio.to_thread(write, messages)
        sender = make(resolve)
        enqueue(sender, range(5))
        atexit.register(enqueue, sender, range(5, 10))
    """,
    "a thread that outlives the main one": """
        sender = make(shutdown_timeout=5)
        enqueue(sender, range(5))
        after_the_main_thread(lambda: enqueue(sender, range(5, 10)))
    """,
    "first use in such a thread": "after_the_main_thread(lambda: enqueue(make()))",
    "first use in an atexit hook": "atexit.register(enqueue, make())",
    "a Python that starts no thread at exit": """
        def refuse(thread):
            raise RuntimeError("can't create new thread at interpreter shutdown")
        sender = make()
        enqueue(sender)
        threading.Thread.start = refuse
    """,
    "one sender that takes the failures of another": """
        spare = make()
        forward = lambda messages: enqueue(spare, [message.payload for message in messages])
        enqueue(make(hang, on_failure=forward, shutdown_timeout=0.1))
        import logging; logging.disable(logging.WARNING)
    """,
    "such a sender that is the newer one, and so closes first": """
        forward = lambda messages: enqueue(spare, [message.payload for message in messages])
        enqueue(make(hang, on_failure=forward, shutdown_timeout=0.1))
        spare = make()
        spare.start()
        import logging; logging.disable(logging.WARNING)
    """,
}


@pytest.mark.parametrize("case", DELIVERING)
def test_a_script_enqueues_ten_and_returns(tmp_path, case):
    Script(tmp_path, DELIVERING[case]).delivered_quietly(TEN)


@pytest.mark.parametrize(
    ("end", "status"),
    [
        ("sys.exit(3)", 3),
        ("os._exit(4)", 4),
        ("1 / 0", 1),
        ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT),
    ],
)
def test_a_script_that_fails_delivers_and_keeps_its_status(tmp_path, end, status):
    script = Script(tmp_path, f"enqueue(make()); {end}")
    assert (script.status, script.arrived) == (status, TEN)


CHILDREN = {
    "an exit that is looked up first": "if not os.fork(): os._exit(enqueue(make()) or 0)",
    "an exit that was imported earlier": "if not os.fork(): enqueue(make()); _exit(0)",
    "a SIGTERM during the drain": """if not os.fork():
        enqueue(make(lambda batch: (os.kill(os.getpid(), 15), time.sleep(0.1), write(batch))))
        os._exit(0)""",
}


@pytest.mark.parametrize("case", CHILDREN)
def test_a_child_that_ends_by_os_exit_delivers(tmp_path, case):
    source = f"{CHILDREN[case]}\nassert os.wait()[1] == 0"
    Script(tmp_path, source, before=f"from os import _exit{PRELUDE}").delivered_quietly(TEN)


def test_os_exit_in_a_handler_ends_the_process_and_the_loss_is_logged(tmp_path):
    script = Script(tmp_path, "make(lambda messages: os._exit(5)).send(1, 'events')")
    assert (script.status, "1 message(s) are lost" in script.errors) == (5, True)


CLOSES = {
    "on the main thread": "sender.close()",
    "on another": "threading.Thread(target=sender.close).start()",
    "by a drop": "senders.clear(); del sender",
}


@pytest.mark.parametrize("close", CLOSES)
def test_a_closed_sender_gives_back_the_signals_of_a_child(tmp_path, close):
    source = f"""
        from multiprocessing import get_context

        def has_signals():
            return any(callable(signal.getsignal(n)) for n in (signal.SIGTERM, signal.SIGURG))

        def child():
            signal.alarm(30)
            sender = make()
            enqueue(sender)
            with make():
                pass
            assert has_signals()  # One sender is still running.
            {CLOSES[close]}
            while has_signals():
                assert "{close}" != "on the main thread"
                time.sleep(0.01)
            assert signal.set_wakeup_fd(-1) == -1

        get_context("fork").Process(target=child).start()
    """
    Script(tmp_path, source).delivered_quietly(TEN)


def test_a_close_leaves_the_signal_handler_that_a_child_installed_meanwhile(tmp_path):
    source = """
        from multiprocessing import get_context

        def child():
            with make() as sender:
                enqueue(sender)
                signal.signal(signal.SIGTERM, print)
            assert signal.getsignal(signal.SIGTERM) is print

        get_context("fork").Process(target=child).start()
    """
    Script(tmp_path, source).delivered_quietly(TEN)


def test_ten_reach_rabbitmq_by_host_name(tmp_path, rabbitmq):
    source = """
        from batchsender.handlers.rabbitmq import RabbitMQHandler
        atexit.register(enqueue, make(RabbitMQHandler(sys.argv[1])), channel=sys.argv[2])
    """
    queue, url = rabbitmq.declare(), rabbitmq.url.replace("127.0.0.1", "localhost")
    Script(tmp_path, source, url, queue).delivered_quietly([])
    assert list(map(json.loads, rabbitmq.bodies(queue))) == TEN


def test_ten_reach_kinesis_by_host_name(tmp_path, kinesalite):
    source = """
        from batchsender.handlers.kinesis import KinesisHandler
        handler = KinesisHandler(sys.argv[1], endpoint_url=f"http://localhost:{sys.argv[2]}")
        enqueue(make(handler, shutdown_timeout=40))
    """
    stream, port = kinesalite.create_stream(), str(kinesalite.port)
    Script(tmp_path, source, stream, port, **kinesalite.environment).delivered_quietly([])
    assert sorted(map(json.loads, kinesalite.bodies(stream))) == TEN


@pytest.mark.parametrize("earlier", ["pass", "import threading", "use(); sender.enqueue(10, 'a')"])
def test_a_hook_that_is_older_than_the_import_delivers(tmp_path, earlier):
    source = f"""
        import atexit

        def use():
            global sender
            exec({PRELUDE!r}, globals())
            sender = sender or make()

        sender = None
        atexit.register(lambda: (use(), enqueue(sender)))
        {earlier}
    """
    Script(tmp_path, source, before="").delivered_quietly(range(11 if "use" in earlier else 10))


def test_a_daemon_thread_loses_nothing_that_was_accepted(tmp_path):
    source = """
        def produce():
            for number in range(10**9):
                try:
                    sender.enqueue(number, "events")
                except SenderClosed:
                    continue
                os.write(2, b"%d " % number)
                has_begun.set()

        sender, has_begun = make(), threading.Event()
        threading.Thread(target=produce, daemon=True).start()
        has_begun.wait()
    """
    script = Script(tmp_path, source)
    assert script.status == 0
    assert set(script.arrived) >= set(map(int, script.errors.split())) >= {0}


HUNG = {
    "a thread": "handler = hang",
    "the default executor": "async def handler(messages): await asyncio.to_thread(hang, messages)",
    "the loop": "async def handler(messages): hang(messages)\n"
    "sys.modules['batchsender._core.blocking.lifecycle'].GRACE_SECONDS = 0.05",
}


@pytest.mark.parametrize("where", HUNG)
def test_a_hung_handler_does_not_hold_up_the_exit_and_the_loss_is_logged(tmp_path, where):
    source = "\nenqueue(make(handler, shutdown_timeout=0.2, handler_timeout=0.2))"
    script = Script(tmp_path, HUNG[where] + source)
    assert script.status == 0
    assert "gave up 10 message(s), and there is no on_failure" in script.errors


def test_ctrl_c_cuts_the_exit_short_and_on_failure_gets_the_rest(tmp_path):
    source = """
        def interrupt(messages):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            hang(messages)
        enqueue(make(interrupt, on_failure=write, shutdown_timeout=600))
    """
    assert Script(tmp_path, source).arrived == TEN


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_children_of_multiprocessing_deliver(tmp_path, method):
    source = """
        import multiprocessing
        sender = make()

        def child():
            enqueue(sender, range(5))
            after_the_main_thread(lambda: enqueue(sender, range(5, 10)))

        if __name__ == "__main__":
            sender.enqueue(10, "events")
            process = multiprocessing.get_context(sys.argv[1]).Process(target=child)
            process.start()
            process.join()
            assert process.exitcode == 0
    """
    Script(tmp_path, source, method).delivered_quietly(range(11))


POOLS = {
    "terminated": "with Pool(2) as pool: pool.map(task, range(10))",
    "joined": "pool = Pool(2, maxtasksperchild=2); pool.map(task, range(10), 1); "
    "pool.close(); pool.join()",
    "executor": "with ProcessPoolExecutor(2) as pool: list(pool.map(task, range(10)))",
}


@pytest.mark.parametrize("pool", POOLS)
def test_the_workers_of_a_pool_deliver(tmp_path, pool):
    source = f"""
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import Pool
        sender = make(lambda messages: (time.sleep(0.1), write(messages)))

        def task(number):
            sender.enqueue(number, "events")

        if __name__ == "__main__":
            {POOLS[pool]}
    """
    Script(tmp_path, source).delivered_quietly(TEN)


@pytest.mark.parametrize("receiver", ["any thread", "not the main thread"])
def test_a_terminated_child_delivers_and_then_dies_of_the_signal(tmp_path, receiver):
    source = """
        from multiprocessing import Event, Process

        def child(has_enqueued):
            enqueue(make())
            if sys.argv[1] != "any thread":
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            has_enqueued.set()
            time.sleep(600)

        if __name__ == "__main__":
            has_enqueued = Event()
            process = Process(target=child, args=[has_enqueued])
            process.start()
            has_enqueued.wait()
            process.terminate()
            process.join()
            assert process.exitcode == -signal.SIGTERM
    """
    Script(tmp_path, source, receiver).delivered_quietly(TEN)


@pytest.mark.parametrize("shutdown_timeout", [1, 10], ids=["in the close", "in the flush"])
def test_a_signals_exit_does_not_cut_the_drain_short(tmp_path, shutdown_timeout):
    source = f"""
        def slow(messages):
            time.sleep(0.6)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.1)
            write(messages)

        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        sender = make(slow, shutdown_timeout={shutdown_timeout}.2)
        enqueue(sender)
    """
    Script(tmp_path, source).delivered_quietly(range(10))


def test_os_exit_ends_the_process_though_a_log_handler_blocks(tmp_path):
    source = """
        import logging
        class Stuck(logging.Handler):
            emit = staticmethod(hang)
        logging.getLogger().addHandler(Stuck())
        sender = QueueMessageSender()
        sender.add_message_handler(GlobalMessageHandler(write))
        enqueue(sender)
        os._exit(7)
    """
    assert Script(tmp_path, source).status == 7
