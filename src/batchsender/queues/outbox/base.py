"""The checks that every kind of database shares."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, cast

from ..._core.errors import ConfigurationError
from ..connection import Connection
from ..envelope import Envelope
from .clients import Client, client_of

if TYPE_CHECKING:
    from ..drivers.sql import SqlDriver

#: Each envelope, with its channel's name in the service.
Entries = list[tuple[str, Envelope]]


class Outbox(ABC):
    """Writes one queue's messages on its callers' connections. Any thread or loop may use it."""

    dialect: str

    def __init__(self, connection: Connection, mark: str | None) -> None:
        self._connection = connection
        self._driver = cast("SqlDriver", connection.model)
        self._tables = self._driver._tables
        self._mark = mark

    async def write(
        self, connection: object, entries: Entries, *, is_blocking: bool, once: bool
    ) -> dict[str, str]:
        """Whatever this refuses, it refuses before any write, so the transaction can go on.

        With `once`, their keys are unique keys. For each message that is therefore not stored, it
        returns the id of the holder.
        """
        client = await client_of(connection, is_blocking=is_blocking)
        if client.dialect != self.dialect:
            raise ConfigurationError(
                f"the connection is to a {client.dialect} database, and the queue is in "
                f"{self.dialect}; open the queue in the connection's database"
            )
        return await self._write(client, entries, once)

    @abstractmethod
    async def _write(self, client: Client, entries: Entries, once: bool) -> dict[str, str]: ...


def different_database(theirs: str, ours: str) -> ConfigurationError:
    return ConfigurationError(
        f"the connection is to a different database ({theirs}) than the queue ({ours}), so no "
        "worker would find the messages; open the queue in the connection's database"
    )


def no_transaction(client: Client) -> ConfigurationError:
    return ConfigurationError(
        "the connection is in autocommit with no transaction open, so a rollback could not take "
        f"the messages back; {client.how_to_begin}, or leave out connection="
    )
