import time

import anyio
import pytest

from batchsender.queues import open_queue


@pytest.fixture
async def queue(monkeypatch):
    """One in memory. A queue's times are Unix times, so those must follow a virtual clock too."""
    real, began = time.time(), anyio.current_time()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: real + anyio.current_time() - began)
        yield open_queue("memory://")
