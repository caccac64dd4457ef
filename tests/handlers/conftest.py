import pytest

from ..support.helpers import backend_options


@pytest.fixture
def anyio_backend(request):
    """Real time on asyncio, unless a test names other backends: these talk to real servers."""
    return backend_options(getattr(request, "param", "asyncio"))
