"""Checks the broker's URLs, and refuses the options that aiormq would ignore or misread."""

from collections.abc import Sequence
from ssl import SSLContext
from typing import Any

from yarl import URL

from ... import ConfigurationError

_TLS_OPTIONS = ("cafile", "capath", "cadata", "certfile", "keyfile", "no_verify_ssl")
#: A node that falls silent shows only by its missing heartbeats, and the broker's default is 60 s.
CLUSTER_HEARTBEAT_SECONDS = 5
#: For a publisher with one node. A worker waits long for a call, so this must notice silence first.
PUBLISHER_HEARTBEAT_SECONDS = 10


def parse_urls(given: str | Sequence[str], ssl_context: SSLContext | None) -> list[URL]:
    texts: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    urls = [_parse_url(text, ssl_context) for text in texts]
    if not urls:
        raise ConfigurationError("the list of URLs is empty; give one for each node")
    return urls if len(urls) == 1 else with_a_heartbeat(urls, CLUSTER_HEARTBEAT_SECONDS)


def with_a_heartbeat(urls: list[URL], seconds: int) -> list[URL]:
    """A URL that names its own interval keeps it."""
    return [
        url if "heartbeat" in url.query else url.update_query(heartbeat=seconds) for url in urls
    ]


def node_of(url: URL) -> str:
    """The part of the URL that is safe to show."""
    return f"{url.host}:{url.port}" if url.port else str(url.host)


def _parse_url(text: str, ssl_context: SSLContext | None) -> URL:
    url = _parse(text)
    _check_tls(url, ssl_context)
    # aiormq turns heartbeats off when it cannot read their interval.
    heartbeat = url.query.get("heartbeat", "0")
    if not (heartbeat.isdecimal() and len(heartbeat) <= 5 and int(heartbeat) < 65535):
        raise ConfigurationError(
            "the URL's heartbeat is not valid; use a whole number of seconds below 65535"
        )
    return url


def _parse(text: str) -> URL:
    try:
        url = URL(text)
        # An "@" past the host means that a password with "/", "?" or "#" in it was cut in two.
        if url.scheme in ("amqp", "amqps") and url.host and "@" not in str(url.relative()):
            return url
    except (TypeError, ValueError):
        pass  # The parser's own error may quote the password.
    raise ConfigurationError(
        "the URL is not valid; write amqp://user:password@host:5672/vhost or amqps://..., "
        "with any special characters percent-encoded"
    )


def _check_tls(url: URL, ssl_context: SSLContext | None) -> None:
    given = [name for name in _TLS_OPTIONS if name in url.query]
    if url.scheme == "amqp" and (given or ssl_context):
        name = given[0] if given else "ssl_context"
        raise ConfigurationError(f"{name} has no effect on an amqp:// URL; use amqps://")
    if given and ssl_context:
        raise ConfigurationError(
            f"the URL's {given[0]} has no effect beside ssl_context; use one or the other"
        )
    if "keyfile" in given and "certfile" not in given:
        raise ConfigurationError("the URL's keyfile has no effect alone; add certfile")
    # aiormq takes any other text, even "false", as an order not to verify the broker.
    if url.query.get("no_verify_ssl", "0") not in ("0", "1"):
        raise ConfigurationError("the URL's no_verify_ssl is not valid; use 0 or 1")
