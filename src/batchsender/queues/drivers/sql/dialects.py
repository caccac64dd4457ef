"""The few things that each kind of database does in its own way."""

import time
from typing import Any

from sqlalchemy import (
    ARRAY,
    BigInteger,
    Connection,
    Double,
    Engine,
    Text,
    any_,
    bindparam,
    event,
    func,
    literal_column,
    select,
    text,
)
from sqlalchemy.dialects.postgresql import BIT
from sqlalchemy.sql import ColumnElement, Select

from ...._core.errors import ConfigurationError
from ...._core.settings import MIB
from ..ordering import line_of


class AnyDatabase:
    max_envelope_bytes = 128 * MIB
    keeps_order = False
    has_lateral_joins = False
    glance_seconds: float | None = None

    def equip(self, engine: Engine) -> None:
        return

    def line_of(self, key: ColumnElement[bytes]) -> ColumnElement[float]:
        """As the function `line_of`, for a database that keeps order."""
        return func.batchsender_line(key, type_=Double)

    def check_server(self, connection: Connection) -> None:
        return

    def begin(self, connection: Connection) -> float:
        """Start a transaction, and return the Unix time by which leases are kept."""
        return time.time()

    def among(self, column: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
        return column.in_(bindparam(parameter, expanding=True))

    def distinct(self, column: ColumnElement[str]) -> Select[str]:
        return select(column).group_by(column)


class SQLite(AnyDatabase):
    keeps_order = True

    def equip(self, engine: Engine) -> None:
        @event.listens_for(engine, "connect")
        def add_our_function(connection: Any, _: object) -> None:
            connection.create_function("batchsender_line", 1, line_of)


class PostgreSQL(AnyDatabase):
    keeps_order = has_lateral_joins = True
    glance_seconds = 0.07

    # A queue grows and empties faster than its statistics follow, and a plan made for an empty
    # table reads all of a full one. So the planner is left no choice but to walk an index.
    # The timeout frees the rows of a client that vanishes with a transaction open.
    _BEGIN = text(
        "SELECT date_part('epoch', clock_timestamp()), "
        "set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true), "
        "set_config('enable_sort', 'off', true), set_config('jit', 'off', true), "
        "set_config('idle_in_transaction_session_timeout', '30s', true)"
    )

    def begin(self, connection: Connection) -> float:
        return float(connection.execute(self._BEGIN).scalar_one())

    def line_of(self, key: ColumnElement[bytes]) -> ColumnElement[float]:
        digits = func.encode(func.sha256(func.coalesce(key, literal_column("''"))), "hex")
        number = literal_column("'x'", Text).concat(digits).cast(BIT(48)).cast(BigInteger)
        return (-1 - number).cast(Double)

    def among(self, column: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
        """One array, so that one prepared statement serves batches of every size."""
        return column == any_(bindparam(parameter, type_=ARRAY(column.type)))

    def distinct(self, column: ColumnElement[str]) -> Select[str]:
        """Hop through the index from each value to the next. GROUP BY would read every row."""
        first = select(column).order_by(column).limit(1)
        found = select(first.scalar_subquery().label("value")).cte(recursive=True)
        following = first.where(column > found.c.value).scalar_subquery()
        found = found.union_all(select(following).where(found.c.value.is_not(None)))
        return select(found.c.value).where(found.c.value.is_not(None))


class MySQL(AnyDatabase):
    max_envelope_bytes = 7 * MIB  # escaped, it must fit MariaDB's default packet of 16 MiB

    # NOW() is local time, which repeats an hour every autumn.
    _NOW = text("SELECT TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))")

    def check_server(self, connection: Connection) -> None:
        dialect: Any = connection.dialect
        if dialect.server_version_info < ((10, 8) if dialect.is_mariadb else (8, 0, 1)):
            raise ConfigurationError(
                "the server lacks SKIP LOCKED or descending indexes; "
                "use MySQL 8 or MariaDB 10.8, or later"
            )

    def begin(self, connection: Connection) -> float:
        return int(connection.execute(self._NOW).scalar_one()) / 1e6


def kind_of(dialect_name: str) -> AnyDatabase:
    kinds = {"postgresql": PostgreSQL, "mysql": MySQL, "mariadb": MySQL, "sqlite": SQLite}
    return kinds.get(dialect_name, AnyDatabase)()
