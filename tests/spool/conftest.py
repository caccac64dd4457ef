import pytest

from ..support.helpers import backend_options


@pytest.fixture(params=["asyncio"])
def anyio_backend(request):
    """Real time, since a virtual clock would run ahead of the spool's thread."""
    return backend_options(request.param)


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "events.db"
