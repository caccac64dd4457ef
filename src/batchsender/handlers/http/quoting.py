"""Quotes a receiver's words for an error, without the request's secrets that they may repeat."""

import re
from base64 import b64decode
from collections.abc import Iterator, Mapping
from contextlib import suppress

from yarl import URL

#: This leaves room in `last_error` for the sender's own words.
MOST_CHARACTERS = 300
#: These replies are about credentials, and may repeat them in a form that no mask would find.
NEVER_QUOTED = {401, 407}

_PUBLIC_HEADERS = {"Accept", "Accept-Encoding", "Content-Encoding", "Content-Type", "User-Agent"}
#: Escaping for JSON, HTML or a URL leaves such a run as it is.
_LONG_RUN = re.compile(r"[A-Za-z0-9_-]{8,}")
#: Shorter text could be in any sentence by chance.
_SHORTEST_SECRET = 4


def quote_reply(body: bytes, url: URL, request_headers: Mapping[str, str]) -> str:
    """One line of printable text, so that a receiver cannot write to a log or a terminal."""
    text = body.decode(errors="replace")
    for secret in sorted(set(_secrets_in(url, request_headers)), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    line = " ".join(text.split())[:MOST_CHARACTERS]
    return "".join(character if character.isprintable() else "?" for character in line)


def _secrets_in(url: URL, headers: Mapping[str, str]) -> Iterator[str]:
    values = list(url.query.values())
    for name, value in headers.items():
        if name not in _PUBLIC_HEADERS:
            scheme, _, credentials = value.partition(" ")
            values += [value, credentials]
            if scheme == "Basic":
                with suppress(ValueError):
                    values += b64decode(credentials).decode().split(":", 1)
    yield from values
    yield from _LONG_RUN.findall(" ".join([url.path, *values]))
