"""What a URL's options mean to one client library."""

from typing import Any

from sqlalchemy import Engine


class ClientOptions:
    """Owns the arguments of the client's `connect`, and what they cannot express."""

    def __init__(self, **arguments: Any) -> None:
        self.arguments = arguments

    def equip(self, engine: Engine) -> None:
        return
