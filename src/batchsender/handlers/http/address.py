"""The URL and the request headers. Either may hold a secret, so errors quote neither."""

import re
from base64 import b64encode
from collections.abc import Mapping
from string import punctuation
from urllib.parse import quote, unquote_to_bytes, urlsplit

from yarl import URL

from ... import ConfigurationError, InvalidMessage

PLACEHOLDER = "{channel}"

_NEVER_IN_A_URL = re.compile(r"[\x00-\x20\x7f{}#]")
_HEADER_NAME = re.compile(r"[a-zA-Z0-9!#$%&'*+.^_`|~-]+")
_HEADER_VALUE = re.compile(r"[\t -~]*")
_FRAMING_HEADERS = {"content-encoding", "content-length", "transfer-encoding", "upgrade"}


class HttpAddress:
    """A URL whose path and query are sent as they were written, since they may be signed."""

    def __init__(self, url: str) -> None:
        try:
            self._parse(url)
        except (AttributeError, TypeError, ValueError):  # a parser's words may quote the password
            raise ConfigurationError(
                "the URL is not valid; write http://host/path or https://user:password@host/path, "
                f"with special characters percent-encoded and {PLACEHOLDER} only after the host"
            ) from None

    def _parse(self, url: str) -> None:
        parts = urlsplit(url)
        userinfo, _, host = parts.netloc.rpartition("@")
        target = parts.path + (f"?{parts.query}" if parts.query else "")
        if (
            parts.scheme not in ("http", "https")
            or _NEVER_IN_A_URL.search(url.replace(PLACEHOLDER, ""))
            or PLACEHOLDER in parts.netloc
            or (parts.port is not None and "@" in target)  # a password that a "/" cut in two
        ):
            raise ValueError
        self.origin = str(URL(f"{parts.scheme}://{host}").origin())
        self._template = self.origin + quote(target, safe=punctuation)
        self.authorization = None
        if userinfo:
            user, _, password = userinfo.partition(":")
            credentials = b64encode(unquote_to_bytes(f"{user}:{password}"))
            self.authorization = f"Basic {credentials.decode()}"

    def check(self, channel: str) -> None:
        if PLACEHOLDER in self._template and (channel in (".", "..") or not channel.isprintable()):
            raise InvalidMessage(
                f"channel {channel!r} cannot stand in a URL; use printable text, not '.' or '..'"
            )

    def url_for(self, channel: str) -> URL:
        text = self._template
        if PLACEHOLDER in text:
            self.check(channel)
            text = text.replace(PLACEHOLDER, quote(channel, safe=""))
        return URL(text, encoded=True)

    def filled_with(self, values: list[str]) -> str:
        """With one of `values` for each placeholder. Only their slashes are left as they are."""
        for value in values:
            # Some servers decode before they resolve, or take these characters for a slash.
            if "" in value.split("/") or {".", ".."} & set(re.split(r"[/\\;]", value)):
                raise InvalidMessage(f"{value[:100]!r} cannot stand in a URL, which it could leave")
        first, *rest = self._template.split(PLACEHOLDER)
        return first + "".join(quote(v) + text for v, text in zip(values, rest, strict=True))


def checked_headers(headers: Mapping[str, str], authorization: str | None) -> dict[str, str]:
    """A copy with names in title case, and with the URL's `authorization` if it has one."""
    if not isinstance(headers, Mapping):
        raise ConfigurationError("headers must be a mapping of names to values")
    checked = {"Authorization": authorization} if authorization else {}
    for name, value in headers.items():
        if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)):
            raise ConfigurationError("a header's name is not valid; use letters, digits and '-'")
        if not (isinstance(value, str) and _HEADER_VALUE.fullmatch(value)):
            raise ConfigurationError(
                f"the value of header {name} is not valid; use an ASCII str with no line break"
            )
        if name.lower() in _FRAMING_HEADERS:
            raise ConfigurationError(f"header {name} is the handler's to set; leave it out")
        if name.title() in checked:
            raise ConfigurationError(f"header {name} is given twice, or by the URL too; keep one")
        checked[name.title()] = value
    return checked
