"""The few things that each kind of database does in its own way."""

import time
from functools import lru_cache
from typing import Any

from sqlalchemy import (
    ARRAY,
    JSON,
    BigInteger,
    Column,
    Connection,
    Double,
    Engine,
    Text,
    any_,
    bindparam,
    cast,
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

_PAGE_ROWS = 1000
_INVALID_CATALOG_NAME = "3D000"
_MYSQL_UNKNOWN_DATABASE = 1049


class AnyDatabase:
    max_envelope_bytes = 128 * MIB
    keeps_order = False
    has_lateral_joins = False
    has_one_writer = False
    glance_seconds: float | None = None

    def equip(self, engine: Engine) -> None:
        return

    def line_of(self, key: ColumnElement[bytes]) -> ColumnElement[float]:
        """As the function `line_of`, for a database that keeps order."""
        return func.batchsender_line(key, type_=Double)

    def check_server(self, connection: Connection) -> None:
        return

    def is_a_missing_database(self, error: BaseException) -> bool:
        """Whether the client's error says that the server has no database of that name."""
        return getattr(error, "sqlstate", None) == _INVALID_CATALOG_NAME

    def begin(self, connection: Connection) -> float:
        """Start a transaction, and return the Unix time by which leases are kept."""
        return time.time()

    def clock(self) -> ColumnElement[float]:
        """That time, for a statement that runs alone."""
        return bindparam("clock", type_=Double, callable_=time.time)

    def typed(self, column: Column[Any]) -> ColumnElement[Any]:
        """The column, such that its values have its declared type."""
        return column

    def names(self) -> ColumnElement[str] | None:
        """A table's one column, from the parameter `names`, if the database can join on that."""
        return None

    def among(self, column: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
        return column.in_(bindparam(parameter, expanding=True))

    def distinct(self, connection: Connection, column: ColumnElement[str]) -> list[str]:
        """Each page of the index begins past the last value found. GROUP BY would read it all."""
        found: list[str] = []
        while True:
            rest = select(column).where(column > (found[-1] if found else ""))
            [value] = rest.order_by(column).limit(_PAGE_ROWS).subquery().c
            page = connection.scalars(select(value).distinct().order_by(value)).all()
            if not page or page[-1:] == found[-1:]:
                return found
            found += page


class SQLite(AnyDatabase):
    keeps_order = has_one_writer = True
    glance_seconds = 0.25

    def equip(self, engine: Engine) -> None:
        @event.listens_for(engine, "connect")
        def add_our_function(connection: Any, _: object) -> None:
            connection.create_function("batchsender_line", 1, line_of)

    def typed(self, column: Column[Any]) -> ColumnElement[Any]:
        return cast(column, column.type).label(column.name)

    def names(self) -> ColumnElement[str]:
        return func.json_each(bindparam("names", type_=JSON)).table_valued("value").c.value

    def distinct(self, connection: Connection, column: ColumnElement[str]) -> list[str]:
        return list(connection.scalars(_loose_index_scan(column)).all())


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

    def clock(self) -> ColumnElement[float]:
        return literal_column("date_part('epoch', statement_timestamp())", Double)

    def names(self) -> ColumnElement[str]:
        """The subquery hides their number, or the planner would compile a long list's query."""
        names = select(bindparam("names", type_=ARRAY(Text))).scalar_subquery()
        return func.unnest(names).table_valued("name").render_derived().c.name

    def line_of(self, key: ColumnElement[bytes]) -> ColumnElement[float]:
        digits = func.encode(func.sha256(func.coalesce(key, literal_column("''"))), "hex")
        number = literal_column("'x'", Text).concat(digits).cast(BIT(48)).cast(BigInteger)
        return (-1 - number).cast(Double)

    def among(self, column: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
        """One array, so that one prepared statement serves batches of every size."""
        return column == any_(bindparam(parameter, type_=ARRAY(column.type)))

    def distinct(self, connection: Connection, column: ColumnElement[str]) -> list[str]:
        return list(connection.scalars(_loose_index_scan(column)).all())


class MySQL(AnyDatabase):
    max_envelope_bytes = 7 * MIB  # escaped, it must fit MariaDB's default packet of 16 MiB
    glance_seconds = 0.25

    # NOW() is local time, which repeats an hour every autumn.
    _NOW = "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6)"

    def check_server(self, connection: Connection) -> None:
        dialect: Any = connection.dialect
        if dialect.server_version_info < ((10, 8) if dialect.is_mariadb else (8, 0, 1)):
            raise ConfigurationError(
                "the server lacks SKIP LOCKED or descending indexes; "
                "use MySQL 8 or MariaDB 10.8, or later"
            )

    def is_a_missing_database(self, error: BaseException) -> bool:
        return error.args[:1] == (_MYSQL_UNKNOWN_DATABASE,)

    def begin(self, connection: Connection) -> float:
        return float(connection.execute(select(self.clock())).scalar_one())

    def clock(self) -> ColumnElement[float]:
        return literal_column(self._NOW, Double)


@lru_cache(maxsize=64)
def _loose_index_scan(column: ColumnElement[str]) -> Select[str]:
    """Hop through the index from each value to the next. GROUP BY would read every row."""
    first = select(column).order_by(column).limit(1)
    found = select(first.scalar_subquery().label("value")).cte(recursive=True)
    following = first.where(column > found.c.value).scalar_subquery()
    found = found.union_all(select(following).where(found.c.value.is_not(None)))
    return select(found.c.value).where(found.c.value.is_not(None))


def kind_of(dialect_name: str) -> AnyDatabase:
    kinds = {"postgresql": PostgreSQL, "mysql": MySQL, "mariadb": MySQL, "sqlite": SQLite}
    return kinds.get(dialect_name, AnyDatabase)()
