"""A new, empty queue of each driver, on its real server or its usual emulator."""

import tempfile
from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .azure import Azurite
from .beanstalk import Beanstalkd
from .kinesis import CREDENTIALS
from .rabbitmq import RabbitMQ
from .redis import RedisServer
from .sql import PostgreSQL
from .sqs import Moto


class Service(NamedTuple):
    url: str
    port: int | None = None  # None if there is no server
    restart: Callable[[], None] | None = None  # It keeps the data, and blocks until it is done.
    options: dict = {}  # noqa: RUF012

    def url_through(self, proxy_port):
        return self.url.replace(f"127.0.0.1:{self.port}", f"127.0.0.1:{proxy_port}")


@contextmanager
def new_service(driver):
    with tempfile.TemporaryDirectory(prefix=f"batchsender-{driver}-") as name:
        folder = Path(name)
        match driver:
            case "memory":
                yield Service("memory://")
            case "sqlite":
                yield Service(f"sqlite:///{folder}/queue.db")
            case "file":
                yield Service(f"file://{folder}/queue")
            case "redis":
                with RedisServer(folder) as server:
                    yield Service(server.url, server.port, server.restart)
            case "postgresql":
                with PostgreSQL() as server:
                    yield Service(server.url, server.port, server.restart)
            case "amqp":
                with RabbitMQ(folder) as server:
                    yield Service(server.url, server.port, lambda: (server.kill(), server.start()))
            case "beanstalk":
                with Beanstalkd(folder) as server:
                    yield Service(server.url, server.port, server.restart)
            case "sqs":
                with Moto() as server:
                    endpoint = server.options["endpoint_url"]
                    url = f"sqs://?region_name=us-east-1&endpoint_url={endpoint}"
                    yield Service(url, server.port, server.outage, CREDENTIALS)
            case "azure":
                with Azurite(folder) as server:
                    yield Service(server.url, server.port, server.restart)


#: Those whose queue several processes can share.
DRIVERS = ("sqlite", "file", "redis", "postgresql", "amqp", "beanstalk", "sqs", "azure")
#: These run on emulators, which manage only some hundreds of requests a second.
EMULATED = ("sqs", "azure")
