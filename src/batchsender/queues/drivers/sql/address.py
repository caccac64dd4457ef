"""From a URL to an engine. No error here quotes the URL, which may hold a password."""

import re
from urllib.parse import parse_qsl

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError, InvalidRequestError, NoSuchModuleError
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from ...._core.errors import ConfigurationError, needs_extra
from ...connection import CALL_SECONDS
from .client_options import ClientOptions
from .libpq import AsyncpgOptions
from .mysql_tls import AsyncmyOptions
from .sqlite_connection import CursorClosingConnection

MOST_CONNECTIONS = 10
#: An older connection is replaced before use, since a firewall may have dropped it unannounced.
CONNECTION_SECONDS = 60
#: A call waits so long for SQLite's lock, which is a little less than the limit of a whole call.
SQLITE_LOCK_SECONDS = CALL_SECONDS - 5

_ASYNCPG = "postgresql+asyncpg"
_FULL_SCHEMES = {
    "postgresql": _ASYNCPG,
    "postgres": _ASYNCPG,
    "postgres+asyncpg": _ASYNCPG,
    "mysql": "mysql+asyncmy",
    "mariadb": "mariadb+asyncmy",
}
_EXTRAS = {"asyncpg": "postgresql", "asyncmy": "mysql"}
_TABLE_OPTIONS = ("table", "marks_table", "groups_table", "schema")

_HOST = r"(\[[^]@/]+\]|[^][:@/,#]*)(:\d{1,5})?"
_LOCATION = re.compile(rf"([^@/#]*@)?{_HOST}(,{_HOST})*(/[^@#]*)?")
_MALFORMED = (
    "the URL is not valid; write it as postgresql://user:password@host:5432/database?name=value, "
    "and percent-encode any of @ / ? # in the password"
)


class SqlAddress:
    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        scheme = _FULL_SCHEMES.get(scheme.lower(), scheme.lower())
        location, _, query = rest.partition("?")
        try:
            options = dict(parse_qsl(query, strict_parsing=True))
            if not _LOCATION.fullmatch(location) or "@" in "".join(options):
                raise ValueError
            self.table_options = {n: options.pop(n) for n in _TABLE_OPTIONS if n in options}
            self.secrets = (options.get("sslpassword", ""),)
            self._client = _client_options(scheme, location, options)
            if scheme == _ASYNCPG:
                self._url = URL.create(scheme)
            else:
                self._url = make_url(f"{scheme}://{location}").update_query_dict(options)
        except ConfigurationError:
            raise
        except (ValueError, ArgumentError):
            raise ConfigurationError(_MALFORMED) from None
        is_sqlite = self._url.get_backend_name() == "sqlite"
        if is_sqlite and (self._url.database in (None, "", ":memory:") or "uri" in options):
            raise ConfigurationError("the URL names no file; name one, or use memory://")

    @property
    def libpq_url(self) -> str:
        """A PostgreSQL address, in the form that every client of it reads."""
        if isinstance(self._client, AsyncpgOptions):
            return self._client.libpq_url
        return self._url.set(drivername="postgresql").render_as_string(hide_password=False)

    @property
    def sqlite_path(self) -> str:
        return str(self._url.database)

    def new_engine(self) -> AsyncEngine:
        """It connects when first used."""
        scheme = self._url.drivername
        extra = _EXTRAS.get(scheme.partition("+")[2])
        try:
            if extra is None:
                return self._create_engine()
            with needs_extra(extra):
                return self._create_engine()
        except (NoSuchModuleError, InvalidRequestError):
            raise ConfigurationError(
                f"SQLAlchemy knows {scheme}:// as no database with an asyncio client; "
                "use postgresql://, mysql://, or a pair such as postgresql+psycopg://"
            ) from None

    def _create_engine(self) -> AsyncEngine:
        if not self._url.get_dialect().get_async_dialect_cls(self._url).is_async:
            raise InvalidRequestError  # now, or the user is told to install a client of no use
        is_sqlite = self._url.get_backend_name() == "sqlite"
        engine = create_async_engine(
            self._url,
            connect_args=self._client.arguments,
            # At stricter levels, workers that compete fail or block each other.
            isolation_level="SERIALIZABLE" if is_sqlite else "READ COMMITTED",
            hide_parameters=True,
            pool_size=MOST_CONNECTIONS,
            max_overflow=0,
            pool_use_lifo=True,
            pool_recycle=CONNECTION_SECONDS,
        )
        self._client.equip(engine.sync_engine)
        return engine


def _client_options(scheme: str, location: str, options: dict[str, str]) -> ClientOptions:
    client = scheme.partition("+")[2]
    if client == "asyncpg":
        return AsyncpgOptions(location, options)
    if client == "asyncmy":
        return AsyncmyOptions(options)
    if client.startswith("psycopg"):
        return ClientOptions(prepare_threshold=None)  # A pooler would lose what it prepares.
    if client == "aiosqlite":
        options.setdefault("timeout", str(SQLITE_LOCK_SECONDS))
        return ClientOptions(factory=CursorClosingConnection)
    return ClientOptions()
