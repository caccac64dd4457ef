"""Real Celery, whose prefork children end by os._exit()."""

import os
import signal
import subprocess
import sys

from ..support.scripts import PRELUDE

TASKS = f"""{PRELUDE}
from celery import Celery
from celery.concurrency.asynpool import AsynPool

# Celery would look for children that have ended only every 5 s.
AsynPool.timers = property(lambda pool: {{pool.maintain_pool: 0.1}})

app = Celery(broker=os.environ["AMQP_URL"], backend="rpc://")
app.conf.task_default_queue = os.environ["QUEUE"]
app.conf.worker_enable_remote_control = False
sender = make()
if "worker" in sys.argv:
    sender.enqueue(10, "events")

@app.task(name="record")
def record(number):
    sender.enqueue(number, "events")

if __name__ == "__main__":
    for number in range(10):
        record.delay(number).get(timeout=60)
"""


def test_children_deliver_as_celery_recycles_and_stops_them(tmp_path, rabbitmq):
    (tmp_path / "tasks.py").write_text(TASKS)
    environment = {**os.environ, "AMQP_URL": rabbitmq.url, "QUEUE": rabbitmq.declare()}
    options = {"cwd": tmp_path, "env": environment, "text": True}
    command = "celery --quiet --app=tasks worker --concurrency=2 --max-tasks-per-child=4"
    command += " --without-mingle --without-gossip --without-heartbeat"
    with subprocess.Popen(
        [sys.executable, "-m", *command.split()], stdout=subprocess.PIPE, **options
    ) as worker:
        try:
            subprocess.run([sys.executable, "tasks.py"], check=True, timeout=90, **options)
        finally:
            worker.send_signal(signal.SIGTERM)
        arrived = map(int, filter(str.isdigit, worker.stdout.read().splitlines()))
    assert sorted(arrived) == list(range(11))
