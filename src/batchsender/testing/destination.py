"""How `HandlerContract` reads a destination, and how it makes one fail."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol


class Received(NamedTuple):
    """A message as a reader of the destination sees it, for `HandlerContract`."""

    text: str | bytes
    key: str | None = None
    headers: Mapping[str, Any] | None = None


class Faults(Protocol):
    """Makes a destination fail. `FaultyProxy` does so for one that is reached over TCP.

    The methods may be plain or async. A fault must be in force when its method returns.
    """

    def go_down(self) -> object:
        """Cut every connection, and turn new ones away. What was on its way never arrives."""

    def go_silent(self) -> object:
        """Take connections and requests, but store nothing and answer nothing."""

    def recover(self) -> object:
        """Serve new connections again."""
