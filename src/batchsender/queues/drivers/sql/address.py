"""From a URL to an engine. No error here quotes the URL, which may hold a password."""

import os
import re
from typing import Any
from urllib.parse import parse_qsl, urlencode

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError, InvalidRequestError, NoSuchModuleError
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from ...._core.errors import ConfigurationError, needs_extra

MOST_CONNECTIONS = 10
#: An older connection is replaced before use, since a firewall may have dropped it unannounced.
CONNECTION_SECONDS = 60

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
# Options of libpq that asyncpg lacks, and would send to the server as settings.
_HINTS = ("keepalives", "tcp_user_timeout", "fallback_application_name")
_SAFEGUARDS = ("channel_binding", "gssencmode")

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
        self._client_options: dict[str, Any] = {}
        try:
            options = dict(parse_qsl(query, strict_parsing=True))
            if not _LOCATION.fullmatch(location) or "@" in "".join(options):
                raise ValueError
            self.table_options = {n: options.pop(n) for n in _TABLE_OPTIONS if n in options}
            self.secrets = (options.get("sslpassword", ""),)
            if scheme == _ASYNCPG:
                self._url, self._client_options = (
                    URL.create(scheme),
                    _for_asyncpg(location, options),
                )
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
        plain = self._url.set(drivername="postgresql").render_as_string(hide_password=False)
        return str(self._client_options.get("dsn", plain))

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
        return create_async_engine(
            self._url,
            connect_args=self._client_options,
            # At stricter levels, workers that compete fail or block each other.
            isolation_level="SERIALIZABLE" if is_sqlite else "READ COMMITTED",
            hide_parameters=True,
            pool_size=MOST_CONNECTIONS,
            max_overflow=0,
            pool_use_lifo=True,
            pool_recycle=CONNECTION_SECONDS,
        )


def _for_asyncpg(location: str, options: dict[str, str]) -> dict[str, Any]:
    """asyncpg reads a libpq URL itself, which SQLAlchemy would take apart."""
    arguments: dict[str, Any] = {}
    if (seconds := float(options.pop("connect_timeout", 0))) > 0:
        arguments["timeout"] = seconds
    if "ssl" in options:  # SQLAlchemy's spelling
        options.setdefault("sslmode", options.pop("ssl"))
    if "," in location.rpartition("@")[2] and "PGTARGETSESSIONATTRS" not in os.environ:
        # Or the first host that answers would be chosen, even after it has become a standby.
        options.setdefault("target_session_attrs", "read-write")
    for name in _SAFEGUARDS:
        if options.pop(name, None) not in (None, "disable", "prefer"):
            raise ConfigurationError(
                f"asyncpg cannot enforce {name}; use sslmode=verify-full in its place, "
                "or postgresql+psycopg://"
            )
    kept = {name: value for name, value in options.items() if not name.startswith(_HINTS)}
    return {**arguments, "dsn": f"postgresql://{location}?{urlencode(kept)}"}
