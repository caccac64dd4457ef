"""The fixtures and switches of the contract."""

from collections.abc import Callable
from typing import Any

import pytest

from ... import MessageHandler
from ..destination import Faults
from .rig import Reader, Rig

#: What a handler or its destination may lack.
FEATURES = {
    "keys": "A reader cannot see a message's key.",
    "headers": "The destination has no headers, so `enqueue` must refuse a message with some.",
    "checks": "It cannot know its limits in `enqueue`, and rejects a message when it is sent.",
    "order": "The destination keeps no order, even within a key.",
    "connections": "`faults` has no `connections` and `open_connections` to count with.",
    "silence": "`faults` has no `go_silent`.",
    "prompt failure": "A call to a destination that is down may wait until it is cancelled.",
    "processes": "What a forked child sends cannot be read in its parent.",
}


class Base:
    pytestmark = pytest.mark.anyio

    #: What the handler or its destination lacks: "keys", "headers", "checks", "order",
    #: "connections", "silence", "prompt failure" or "processes". The tests that need it are
    #: skipped.
    lacks: frozenset[str] = frozenset()
    #: How long a test waits to see that nothing happens, in seconds.
    moment = 0.05
    #: The longest that a failing call, a cancellation or a close may take.
    promptly = 3.0
    #: The longest that a test waits for its messages to be sent, retries included.
    patience = 20.0
    #: The longest that `received` may take to show a message that was sent.
    read_lag = 20.0
    #: How many connections one call may try. Any more are taken for retries.
    connections_per_call = 1

    def __init_subclass__(cls) -> None:
        if unknown := set(cls.lacks) - FEATURES.keys():
            raise ValueError(f"{cls.__name__}.lacks has {sorted(unknown)}; use {list(FEATURES)}")

    # Every subclass defines these three.

    @pytest.fixture
    def handler(self) -> MessageHandler:
        """A new handler, not yet opened, for a destination that is empty."""
        raise NotImplementedError("define the fixture `handler`, which returns a new handler")

    @pytest.fixture
    def received(self) -> Reader:
        """A plain or async function. Each call lists all that has arrived so far, in order."""
        raise NotImplementedError("define the fixture `received`, which returns a function")

    @pytest.fixture
    def faults(self) -> Faults:
        """Usually a `FaultyProxy` that the handler connects through, and `received` does not."""
        raise NotImplementedError("define the fixture `faults`, which yields a FaultyProxy")

    # These have defaults.

    @pytest.fixture
    def anyio_backend(self) -> object:
        return "asyncio"

    @pytest.fixture
    def channel(self) -> str:
        """The channel that the tests send on."""
        return "events"

    @pytest.fixture
    def credentials(self) -> list[str]:
        """The passwords and tokens that the handler was given."""
        return []

    @pytest.fixture
    def invalid_messages(self) -> list[dict[str, Any]]:
        """Arguments for `enqueue` that it must refuse, such as `{"key": "k" * 257}`."""
        return []

    @pytest.fixture
    def refuse_once(self) -> Callable[[str], object] | None:
        """A function of a text. The destination fails that message once, and takes the others."""
        return None

    def payload_of(self, text: str) -> Any:
        """Override it if the handler takes no plain text. `received` must give the text back."""
        return text

    # The tests use these.

    @pytest.fixture
    def rig(self, faults: Faults, handler: MessageHandler, received: Reader, channel: str) -> Rig:
        times = (self.promptly, self.patience, self.read_lag)
        return Rig(handler, received, faults, channel, self.payload_of, *times)

    def needs(self, feature: str) -> None:
        if feature in self.lacks:
            pytest.skip(f"it lacks {feature}")
