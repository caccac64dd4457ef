"""From a URL to redis-py's arguments. Its own parser would ignore a mistyped database number."""

from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from ...._core.errors import ConfigurationError

DEFAULT_PORT = 6379
TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


def read_url(url: str) -> tuple[dict[str, Any], bool]:
    """The connection's arguments, and whether eviction is allowed. No error quotes the URL."""
    try:
        parts = urlsplit(url)
        database = parts.path.removeprefix("/") or "0"
        # What follows a stray / ? or # may be the rest of a password.
        if not (parts.hostname and database.isdecimal()) or parts.fragment or "@" in parts.query:
            raise ValueError
        arguments = {
            "host": parts.hostname,
            "port": DEFAULT_PORT if parts.port is None else parts.port,
            "db": int(database),
            "username": unquote(parts.username or "") or None,
            "password": unquote(parts.password or "") or None,
        }
    except ValueError:
        raise ConfigurationError(
            "the URL is not valid; write redis://[USER:PASSWORD@]HOST[:PORT][/DATABASE], with a "
            "number for the database, and percent-encode any of / ? # @ [ ] in the password"
        ) from None
    query = dict(parse_qsl(parts.query, keep_blank_values=True))
    allow_eviction = query.pop("allow_eviction", "false")
    if allow_eviction not in ("true", "false") or not query.keys() <= {*TLS_FILES}:
        raise ConfigurationError(
            f"the URL's query is not valid; it may have {', '.join(TLS_FILES)} "
            "and allow_eviction=true"
        )
    if query and parts.scheme != "rediss":
        raise ConfigurationError("redis:// has no TLS, so it uses no certificate; write rediss://")
    if parts.scheme == "rediss":
        arguments["ssl_check_hostname"] = True  # It is off by default before redis-py 6.
    return arguments | query, allow_eviction == "true"
