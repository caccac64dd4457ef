"""Loads botocore's models of a service without stalling the event loop for long."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import msgspec
from aiobotocore.session import AioSession
from botocore import exceptions
from botocore.loaders import JSONFileLoader

#: A pause lets other tasks take several turns. A bare yield would give them only one.
_PAUSE_SECONDS = 0.001


class FastFileLoader(JSONFileLoader):  # type: ignore[misc]
    """Decodes botocore's list of endpoints, over 1 MB, in a third of the time. It owns nothing."""

    def load_file(self, file_path: str) -> Any:
        path = Path(f"{file_path}.json")
        if path.name == "endpoints.json" and path.is_file():
            return msgspec.json.decode(path.read_bytes())
        return super().load_file(file_path)


async def load_models(session: AioSession, service: str) -> None:
    """Fill the session's caches in short steps. `create_client` would do it in one long stall.

    A thread would not help: decoding JSON holds the GIL, and each of the thousands of file checks
    would have to win the GIL back from a busy loop.
    """
    loader = session.get_component("data_loader")
    steps = [partial(loader.load_data_with_path, "endpoints")]
    for model in ("service-2", "endpoint-rule-set-1"):
        # The cache is keyed by how the arguments are passed, so these calls match botocore's own.
        steps.append(partial(loader.list_available_services, model))
        steps.append(partial(loader.load_service_model, service, model, api_version=None))
    for step in steps:
        await anyio.sleep(_PAUSE_SECONDS)
        # `create_client` decides whether a missing model is an error.
        with suppress(exceptions.DataNotFoundError):
            step()
    await anyio.sleep(_PAUSE_SECONDS)
