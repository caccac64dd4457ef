"""The layout, and how it is made and recognised."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Column, Connection, Dialect, Table
from sqlalchemy.dialects import mysql
from sqlalchemy.exc import DBAPIError
from sqlalchemy.schema import CreateIndex, CreateSchema, CreateTable, ExecutableDDLElement

from ...._core.errors import ConfigurationError
from ...errors import QueueError

VERSION = 1
READY, DELAYED, LEASED, FAILED = range(4)
LONGEST_CHANNEL_BYTES = 1000  # which fits in an index
HEAD = -1  # in place of a member's number, for the row that a group's members lock in turn

# An empty column's name holds the version. Unlike a row or a comment, it comes into being with its
# table on every database, and outlasts TRUNCATE and every kind of dump.
_MARKER = "batchsender_format_"
FORMAT_COLUMN = f"{_MARKER}{VERSION}"
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")
_MYSQL = ("mysql", "mariadb")
_TRANSACTIONAL: dict[str, Any] = {f"{name}_engine": "InnoDB" for name in _MYSQL}
# A lease steps over the index entries of dead rows. By default they stay until they are a fifth of
# the table, so the cost of a message would grow with the backlog.
# It is a statement of its own because SQLAlchemy 2.0 has no option for a table's parameters.
_VACUUM_OFTEN = (
    "ALTER TABLE %(fullname)s SET (autovacuum_vacuum_scale_factor = 0, "
    "autovacuum_vacuum_threshold = 5000, autovacuum_vacuum_cost_delay = 0, "
    "vacuum_index_cleanup = on)"
)


class _ExactName(sa.TypeDecorator[str]):
    """For MySQL, where text ignores case, accents and trailing spaces."""

    impl = sa.VARBINARY(LONGEST_CHANNEL_BYTES)
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> bytes | None:
        return None if value is None else value.encode()

    def process_result_value(self, value: bytes | None, dialect: Dialect) -> str | None:
        return None if value is None else value.decode(errors="replace")


_BYTES = sa.LargeBinary().with_variant(mysql.LONGBLOB(), *_MYSQL)
_SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_CHANNEL = (
    sa.Unicode(LONGEST_CHANNEL_BYTES)
    .with_variant(sa.Text(collation="C"), "postgresql")
    .with_variant(_ExactName(), *_MYSQL)
)


class Tables:
    def __init__(
        self,
        table: str = "batchsender_queue",
        marks_table: str | None = None,
        groups_table: str | None = None,
        schema: str | None = None,
    ) -> None:
        _check_name("table", table, 56)  # PostgreSQL cuts names at 63, and more are made from this
        marks_table = f"{table}_marks" if marks_table is None else marks_table
        _check_name("marks_table", marks_table, 63)
        groups_table = f"{table}_groups" if groups_table is None else groups_table
        _check_name("groups_table", groups_table, 63)
        if schema is not None:
            _check_name("schema", schema, 63)
        if len({table, marks_table, groups_table}) < 3:
            raise ConfigurationError(
                f"the tables are named {table!r}, {marks_table!r} and {groups_table!r}; "
                "use three different names"
            )
        metadata, zero = sa.MetaData(schema=schema), sa.text("0")
        self._schema = schema
        self.messages = Table(
            table,
            metadata,
            Column("seq", _SERIAL, sa.Identity(), primary_key=True),
            Column("due", sa.Double, nullable=False, server_default=zero),  # delay's or lease's end
            Column("lease", sa.BigInteger),
            Column("expires_at", sa.Double),
            Column("attempts", sa.Integer, nullable=False, server_default=zero),
            Column("state", sa.SmallInteger, nullable=False, server_default=zero),
            Column("priority", sa.SmallInteger, nullable=False, server_default=zero),
            Column("channel", _CHANNEL, nullable=False),
            Column("content_type", sa.Text),
            Column("content_encoding", sa.Text),
            # These three are UTF-8 in bytes, since a database's text cannot hold every character.
            Column("id", _BYTES),
            Column("message_key", _BYTES),
            Column("last_error", _BYTES),
            Column("headers", _BYTES),
            Column("body", _BYTES, nullable=False),
            Column(f"{_MARKER}{VERSION}", sa.SmallInteger),
            **_TRANSACTIONAL,
        )
        self._vacuum_often = sa.DDL(_VACUUM_OFTEN).against(self.messages)  # type: ignore[no-untyped-call]
        sa.event.listen(
            self.messages, "after_create", self._vacuum_often.execute_if(dialect="postgresql")
        )
        column = self.messages.c
        #: Within a channel and a state. `due` is 0 when ready, and tells when one failed.
        self.order = (column.due, column.priority.desc(), column.seq)
        self.index = sa.Index(f"{table}_order", column.channel, column.state, *self.order)
        self.marks = Table(
            marks_table,
            metadata,
            Column("name", _CHANNEL, primary_key=True),
            Column("value", sa.String(100), nullable=False),
            Column(f"{_MARKER}{VERSION}", sa.SmallInteger),
            **_TRANSACTIONAL,
        )
        self.groups = Table(
            groups_table,
            metadata,
            Column("name", _CHANNEL, primary_key=True),
            Column("member", sa.Integer, primary_key=True, autoincrement=False),
            Column("result", _BYTES, nullable=False),
            Column(f"{_MARKER}{VERSION}", sa.SmallInteger),
            **_TRANSACTIONAL,
        )
        self.all = (self.messages, self.marks, self.groups)

    def ddl(self, dialect: Dialect) -> str:
        statements: list[ExecutableDDLElement] = [
            *([CreateSchema(self._schema, if_not_exists=True)] if self._schema else []),
            CreateTable(self.messages),
            *([self._vacuum_often] if dialect.name == "postgresql" else []),
            CreateIndex(self.index),
            CreateTable(self.marks),
            CreateTable(self.groups),
        ]
        return "".join(f"{str(each.compile(dialect=dialect)).strip()};\n" for each in statements)

    def found(self, connection: Connection) -> set[Table]:
        return {each for each in self.all if _exists(connection, each)}

    def prepare(self, connection: Connection) -> None:
        """Make only what is missing, so that a role that may create nothing can use the rest."""
        missing = [each for each in self.all if not _exists(connection, each)]
        if missing and (schema := self._schema):
            _make(
                connection,
                lambda: connection.execute(CreateSchema(schema)),
                lambda: sa.inspect(connection).has_schema(schema),
            )
        for table in missing:
            _make(
                connection, partial(table.create, connection), partial(_exists, connection, table)
            )
        # Where DDL has no transactions, the table's maker may have died before it made the index.
        names = (self.messages.name, str(self.index.name), self._schema)
        _make(
            connection,
            partial(self.index.create, connection),
            lambda: sa.inspect(connection).has_index(*names),
        )


def _check_name(option: str, name: object, longest: int) -> None:
    if not (isinstance(name, str) and len(name) <= longest and _NAME.fullmatch(name)):
        raise ConfigurationError(
            f"{option}={name!r} is not valid; use a letter, then letters, digits, _ and -, "
            f"up to {longest} in all (the schema is an option of its own)"
        )


def _exists(connection: Connection, table: Table) -> bool:
    """Raises if something else has its name."""
    inspector = sa.inspect(connection)
    if not inspector.has_table(table.name, table.schema):
        return False
    columns = {each["name"] for each in inspector.get_columns(table.name, table.schema)}
    marked = (re.fullmatch(rf"{_MARKER}(\d+)", name) for name in columns)
    version = max((int(match[1]) for match in marked if match), default=0)
    if version > VERSION:
        raise ConfigurationError(
            f"table {table.fullname} has format version {version}, and this batchsender reads "
            f"{VERSION}; upgrade batchsender"
        )
    if not columns.issuperset(table.c.keys()):
        raise ConfigurationError(
            f"table {table.fullname} is not batchsender's, and was left alone; "
            "choose another name with the option table, marks_table, groups_table or schema"
        )
    return True


def _make(connection: Connection, create: Callable[[], object], exists: Callable[[], bool]) -> None:
    """Processes that start together race to create it, and the losers find it there."""
    try:
        if not exists():
            create()
        connection.commit()
    except DBAPIError as error:
        connection.rollback()
        if not exists():
            raise QueueError(
                f"its tables are missing and could not be made ({reason_of(error)}); run "
                "`batchsender migrate` as a role that may create them"
            ) from None


def reason_of(error: DBAPIError) -> str:
    """A database quotes the row's values below the first line."""
    return str(error.orig).partition("\n")[0]
