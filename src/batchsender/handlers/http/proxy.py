"""Chooses the proxy for an origin: the one that was given, or the one in the usual variables."""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import Literal
from urllib.request import getproxies_environment

from yarl import URL

from ... import ConfigurationError
from .address import HttpAddress

#: A proxy's URL, None for the environment's, or False for none.
ProxyOption = str | Literal[False] | None


class Proxy:
    """Keeps the credentials apart from the URL, so that no error can quote them."""

    def __init__(self, url: str, source: str) -> None:
        try:
            address = HttpAddress(url if "://" in url else f"http://{url}")
        except (ConfigurationError, TypeError):
            raise ConfigurationError(
                f"{source} is not valid; write http://host:port or http://user:password@host:port "
                "with special characters percent-encoded, or pass proxy=False to use none"
            ) from None
        self.url = URL(address.origin)
        credentials = address.authorization
        self.headers = {"Proxy-Authorization": credentials} if credentials else {}


def choose_proxy(option: ProxyOption, origin: str) -> Proxy | None:
    """aiohttp's `trust_env` would also read `.netrc`, and start a thread for each request."""
    if option is False:
        return None
    if option is not None:
        return Proxy(option, "proxy")
    url, variables = URL(origin), getproxies_environment()
    exemptions = variables.get("no", "").lower().replace(",", " ").split()
    if url.scheme not in variables or any(_is_exempt(url, entry) for entry in exemptions):
        return None
    return Proxy(variables[url.scheme], f"{url.scheme.upper()}_PROXY")


def _is_exempt(url: URL, entry: str) -> bool:
    """urllib's own test knows no networks, which clusters usually list in NO_PROXY."""
    with suppress(ValueError):
        return ip_address(url.raw_host or "") in ip_network(entry, strict=False)
    host, domain = url.host_subcomponent, entry.lstrip("*.")
    return entry == "*" or any(
        f".{name}".endswith(f".{domain}") for name in (host, f"{host}:{url.port}")
    )
