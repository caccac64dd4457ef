"""For your tests: a handler that fails when told to, and the suite that every queue must pass."""

from typing import TYPE_CHECKING, Any

from .fake import FakeHandler

if TYPE_CHECKING:
    from .contract import QueueContract

__all__ = ["FakeHandler", "QueueContract"]


def __getattr__(name: str) -> Any:
    if name != "QueueContract":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import pytest  # which a user of FakeHandler need not have

    pytest.register_assert_rewrite(f"{__name__}.contract")
    from .contract import QueueContract

    return QueueContract
