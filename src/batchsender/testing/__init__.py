"""For your tests: a handler that fails when told to, and the suites for handlers and drivers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .destination import Faults, Received
from .fake import FakeHandler
from .proxy import FaultyProxy

if TYPE_CHECKING:
    from .contract import QueueContract
    from .handler_contract import HandlerContract

__all__ = ["FakeHandler", "Faults", "FaultyProxy", "HandlerContract", "QueueContract", "Received"]

_PACKAGE_OF_SUITE = {"HandlerContract": "handler_contract", "QueueContract": "contract"}


def __getattr__(name: str) -> Any:
    if name not in _PACKAGE_OF_SUITE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import pytest  # A user of FakeHandler need not have it.

    package = f"{__name__}.{_PACKAGE_OF_SUITE[name]}"
    pytest.register_assert_rewrite(package)
    return getattr(import_module(package), name)
