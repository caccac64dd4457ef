import pytest

from batchsender.jobs import Jobs

from ..support.helpers import backend_options


@pytest.fixture(params=["asyncio"])
def anyio_backend(request):
    """Real time, since dispatching goes through a thread."""
    return backend_options(request.param)


@pytest.fixture
def jobs():
    jobs = Jobs("memory://")
    yield jobs
    jobs.close()


@pytest.fixture(autouse=True)
def without_django(monkeypatch):
    """The outbox's tests may have set Django up in this process, which changes where jobs run."""
    monkeypatch.setattr("batchsender.jobs.django._is_in_use", lambda: False)
