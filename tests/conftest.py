import os
from urllib.request import getproxies_environment

import pytest
from hypothesis import HealthCheck, settings

from batchsender.testing import FakeHandler

from .support.aws import Aws
from .support.helpers import backend_options
from .support.kafka import MockKafka
from .support.kinesis import FakeKinesis, Kinesalite
from .support.rabbitmq import RabbitMQ
from .support.sql import PostgreSQL

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=5000)
settings.load_profile("seeded")


def pytest_configure():
    """No test may find the developer's AWS account or settings, or reach loopback by a proxy."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "BATCHSENDER_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        BOTO_CONFIG=os.devnull,
        no_proxy=f"127.0.0.1,localhost,::1,{getproxies_environment().get('no', '')}",
    )


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no parallel worker is left with one at the end."""
    slow = ("campaign", "sqs", "kinesis_shards", "rabbitmq_faults", "packaging", "amqp", "azure")
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in slow)


@pytest.fixture(params=["virtual-asyncio", "virtual-trio"])
def anyio_backend(request):
    return backend_options(request.param)


@pytest.fixture
def sink():
    return FakeHandler()


@pytest.fixture
def dead_letters():
    return FakeHandler()


@pytest.fixture(scope="session")
def rabbitmq(tmp_path_factory):
    with RabbitMQ(tmp_path_factory.mktemp("rabbitmq"), "max_message_size = 1048576") as broker:
        yield broker


@pytest.fixture(scope="session")
def kinesalite(tmp_path_factory):
    with Kinesalite(tmp_path_factory.mktemp("kinesalite")) as server:
        yield server


@pytest.fixture
def kafka():
    with MockKafka() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def aws_server():
    with Aws() as server:
        yield server


@pytest.fixture
def aws(aws_server):
    aws_server.recover()
    return aws_server


@pytest.fixture(scope="session")
def postgresql():
    with PostgreSQL() as server:
        yield server


@pytest.fixture
async def fake_kinesis():
    async with FakeKinesis() as server:
        yield server
