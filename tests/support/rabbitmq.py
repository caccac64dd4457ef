"""A private RabbitMQ node, and pika as an independent client of it."""

import os
import shutil
import subprocess
import uuid
from contextlib import ExitStack, contextmanager

import pika
import trustme

from batchsender import RetryPolicy

from .processes import Server, free_ports, require

PROGRAMS = "/usr/lib/rabbitmq/bin"  # Debian's wrappers on PATH would switch user.
SERVER = os.environ.get("TEST_RABBITMQ_SERVER", f"{PROGRAMS}/rabbitmq-server")
ON_LOOPBACK = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
# A starting broker can find a delayed message due before it has recovered its exchanges. It then
# holds the message for this many milliseconds, which are three minutes by default.
RETRY_SOON = "-rabbit dead_letter_worker_publisher_confirm_timeout 5000"
QUICK = RetryPolicy(initial_delay=0.02, max_delay=0.1)


class RabbitMQ:
    def __init__(self, folder, extra_config="", beside=None):
        """A node `beside` another can form a cluster with it."""
        self.folder = folder
        self.port, self.tls_port, dist_port, epmd_port = free_ports(4)
        self._beside = beside
        epmd_port = beside._epmd_port if beside else epmd_port
        self.name = f"test{self.port}@localhost"
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/"
        self.ca_file = folder / "ca.pem"
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(folder / "server.pem")
        certificate.private_key_pem.write_to_path(folder / "server.key")
        (folder / "plugins").write_text("[].")
        (folder / "env.conf").write_text("")
        (folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\n"
            f"listeners.ssl.1 = 127.0.0.1:{self.tls_port}\n"
            f"ssl_options.certfile = {folder}/server.pem\n"
            f"ssl_options.keyfile = {folder}/server.key\n"
            f"{extra_config}\n"
        )
        self._environment = {
            "PATH": os.environ["PATH"],
            "LANG": "C.UTF-8",
            "HOME": str((beside or self).folder),  # which holds the Erlang cookie
            "ERL_EPMD_PORT": str(epmd_port),
            "RABBITMQ_NODENAME": self.name,
            "RABBITMQ_DIST_PORT": str(dist_port),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder / "logs"),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_CONF_ENV_FILE": str(folder / "env.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"{ON_LOOPBACK} {RETRY_SOON} +sbwt none",
        }
        self._epmd_port = epmd_port
        self._node = None

    def __enter__(self):
        with ExitStack() as stack:
            if not self._beside:
                command = [require("epmd"), "-address", "127.0.0.1", "-port", str(self._epmd_port)]
                stack.callback(Server(command, self._epmd_port, self.folder / "epmd.log").kill)
            self.start()
            stack.callback(self.kill)
            self._stop = stack.pop_all().close
        return self

    def __exit__(self, *_):
        self._stop()

    def start(self):
        log = self.folder / "server.log"
        self._node = Server(
            [require(SERVER)], self.port, log, env=self._environment, cwd=self.folder
        )

    def kill(self):
        self._node.kill()

    def join(self, other):
        self.control("stop_app")
        self.control("join_cluster", other.name)
        self.control("start_app")

    def control(self, *arguments):
        folders = os.pathsep.join([os.path.dirname(require(SERVER)), PROGRAMS])
        command = [shutil.which("rabbitmqctl", path=folders), *arguments]
        environment = {**self._environment, "RABBITMQ_CTL_ERL_ARGS": ON_LOOPBACK}
        subprocess.run(command, env=environment, check=True, capture_output=True, timeout=60)

    def raise_memory_alarm(self):
        self.control("set_vm_memory_high_watermark", "0")

    def clear_memory_alarm(self):
        self.control("set_vm_memory_high_watermark", "0.4")

    @contextmanager
    def channel(self):
        with pika.BlockingConnection(pika.URLParameters(self.url)) as connection:
            yield connection.channel()

    def declare(self, queue=None, **arguments):
        queue = queue or unique_name()
        arguments = {name.replace("_", "-"): value for name, value in arguments.items()}
        with self.channel() as channel:
            channel.queue_declare(queue, durable=True, arguments=arguments)
        return queue

    def bind(self, exchange, pattern, **arguments):
        """A new queue for the messages whose routing key has this pattern."""
        queue = self.declare(**arguments)
        with self.channel() as channel:
            channel.queue_bind(queue, exchange, pattern)
        return queue

    def drain(self, queue):
        """Take everything from the queue, as (properties, body)."""
        received = []
        with self.channel() as channel:
            count = channel.queue_declare(queue, passive=True).method.message_count
            if count:
                for method, properties, body in channel.consume(queue, inactivity_timeout=20):
                    assert method, f"only {len(received)} of {count} messages came"
                    received.append((properties, body))
                    if len(received) == count or len(received) % 1000 == 0:
                        channel.basic_ack(method.delivery_tag, multiple=True)
                    if len(received) == count:
                        break
                channel.cancel()
        return received

    def bodies(self, queue):
        return [body for _, body in self.drain(queue)]


def numbers(bodies):
    return sorted(map(int, bodies))


def unique_name():
    return f"test-{uuid.uuid4().hex}"
