import pytest

from batchsender.queues import open_queue

from ..support.virtual_time import unix_time_following_the_loop


@pytest.fixture
async def queue(monkeypatch):
    with unix_time_following_the_loop(monkeypatch):
        yield open_queue("memory://")
