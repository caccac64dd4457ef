import pytest

from ..support.helpers import backend_options
from ..support.http_endpoint import Endpoint


@pytest.fixture
def anyio_backend(request):
    """Real time on asyncio, unless a test names other backends: these talk to real servers."""
    return backend_options(getattr(request, "param", "asyncio"))


@pytest.fixture
async def endpoint():
    endpoint = Endpoint()
    await endpoint.start()
    yield endpoint
    await endpoint.runner.cleanup()
