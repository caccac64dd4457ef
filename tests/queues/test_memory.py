import pytest

from batchsender.queues import open_queue
from batchsender.testing import QueueContract


class TestMemory(QueueContract):
    lacks = frozenset({"processes"})

    @pytest.fixture
    def url(self):
        return "memory://contract"


@pytest.mark.anyio
async def test_a_queue_with_no_name_is_new_each_time():
    await open_queue("memory://").publish(["a"], "events")
    assert await open_queue("memory://").channels() == []
