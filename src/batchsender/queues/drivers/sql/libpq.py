"""libpq's options for asyncpg, which reads some itself and sends the rest as server settings."""

import asyncio
import os
import socket
import ssl
from collections.abc import Callable
from importlib.metadata import version
from ipaddress import ip_address
from typing import Any
from urllib.parse import unquote, urlencode

from sqlalchemy import Engine, event

from ...._core.errors import ConfigurationError
from .client_options import ClientOptions

#: The options that asyncpg cannot follow, each with the values that ask nothing of it.
_UNSUPPORTED = {
    "channel_binding": ("disable", "prefer"),
    "gssdelegation": ("0",),
    "gssencmode": ("disable", "prefer"),
    "load_balance_hosts": ("disable",),
    "max_protocol_version": ("3.0", "3.2", "latest"),
    "min_protocol_version": ("3.0",),
    "oauth_client_id": (),
    "oauth_client_secret": (),
    "oauth_issuer": (),
    "oauth_scope": (),
    "replication": ("0", "false", "no", "off"),
    "require_auth": (),
    "requirepeer": (),
    "requiressl": ("0",),
    "scram_client_key": (),
    "scram_server_key": (),
    "servicefile": (),
    "sslcertmode": ("allow",),
    "sslcompression": ("0",),
    "sslcrldir": (),
    "sslkeylogfile": (),
    "sslsni": ("1",),
}
#: The version of asyncpg that first reads each of these.
_NEWER = {"gsslib": 30, "krbsrvname": 30, "sslnegotiation": 30, "service": 31}
#: The variables that asyncpg would misread or ignore, though they guard or direct a connection.
_VARIABLES = {
    "channel_binding": "PGCHANNELBINDING",
    "gssencmode": "PGGSSENCMODE",
    "hostaddr": "PGHOSTADDR",
    "require_auth": "PGREQUIREAUTH",
    "requirepeer": "PGREQUIREPEER",
    "sslcrldir": "PGSSLCRLDIR",
    "sslrootcert": "PGSSLROOTCERT",
}
#: As in libpq, each has no effect on a system that lacks its socket option.
_TCP_OPTIONS = {
    "keepalives_count": "TCP_KEEPCNT",
    "keepalives_idle": "TCP_KEEPIDLE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}


class AsyncpgOptions(ClientOptions):
    """asyncpg gets a libpq URL in one piece, which SQLAlchemy would take apart."""

    def __init__(self, location: str, options: dict[str, str]) -> None:
        # A pooler gives each transaction another connection, which lacks any statement prepared
        # by name. An unnamed one is sent with each execution, at no extra round trip.
        super().__init__(statement_cache_size=0, prepared_statement_name_func=lambda: "")
        inherited = {name: os.environ.get(variable) for name, variable in _VARIABLES.items()}
        options = {name: value for name, value in {**inherited, **options}.items() if value}
        _refuse_what_cannot_be_followed(location, options)
        _use_libpqs_defaults(location, options)
        if (seconds := _take_number(options, "connect_timeout", 0)) > 0:
            self.arguments["timeout"] = seconds
        self._socket_options = _take_socket_options(options)
        hostaddr = options.pop("hostaddr", None)
        if hostaddr and not _hosts_in(location, options):
            options["host"] = ",".join(f"[{a}]" if ":" in a else a for a in hostaddr.split(","))
            hostaddr = None
        self._addresses = _pair(_hosts_in(location, options), hostaddr) if hostaddr else {}
        self.arguments["dsn"] = self.libpq_url = f"postgresql://{location}?{urlencode(options)}"
        if hostaddr:
            self.libpq_url = (
                f"postgresql://{location}?{urlencode(options | {'hostaddr': hostaddr})}"
            )

    def equip(self, engine: Engine) -> None:
        @event.listens_for(engine, "do_connect")
        def skip_the_name_lookup(_: Any, __: Any, ___: Any, arguments: dict[str, Any]) -> None:
            if self._addresses:
                arguments["loop"] = _LoopWithAddresses(self._addresses)

        @event.listens_for(engine, "connect")
        def set_socket_options(connection: Any, _: Any) -> None:
            link = connection.driver_connection._transport.get_extra_info("socket")
            if link.family in (socket.AF_INET, socket.AF_INET6):
                for option in self._socket_options:
                    link.setsockopt(*option)


class _LoopWithAddresses:
    """The running loop, but it connects to each host's `hostaddr`.

    asyncpg then still uses the host's name to check its certificate and to find its password.
    """

    def __init__(self, addresses: dict[str, str]) -> None:
        self._loop = asyncio.get_running_loop()
        self._addresses = addresses

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loop, name)

    def create_connection(
        self, protocol: Callable[[], Any], host: str, port: int, **options: Any
    ) -> Any:
        if options.get("ssl"):
            options["server_hostname"] = host
        return self._loop.create_connection(protocol, self._addresses[host], port, **options)


def _refuse_what_cannot_be_followed(location: str, options: dict[str, str]) -> None:
    for name, harmless in _UNSUPPORTED.items():
        if options.pop(name, None) not in (None, *harmless):
            source = f" (or {_VARIABLES[name]})" if name in _VARIABLES else ""
            raise ConfigurationError(
                f"asyncpg cannot enforce {name}{source}; remove it, or use postgresql+psycopg://"
            )
    for name in options.keys() & _NEWER:
        if tuple(map(int, version("asyncpg").split(".")[:2])) < (0, _NEWER[name]):
            raise ConfigurationError(f"{name} needs asyncpg 0.{_NEWER[name]}; upgrade asyncpg")
    # libpq lets these replace a part of the address, where asyncpg would ignore them.
    login, _, place = location.rpartition("@")
    user, _, password = login.partition(":")
    hosts, _, database = place.partition("/")
    parts = {"user": user, "password": password, "host": hosts, "dbname": database}
    parts["port"] = hosts and (hosts.rpartition("]")[2].partition(":")[2] or "5432")
    for name, part in parts.items():
        if part and options.get(name, unquote(part)) != unquote(part):
            raise ConfigurationError(
                f"the option {name} differs from the URL's address; write it only there, as in "
                "postgresql://user:password@host:5432/database"
            )


def _use_libpqs_defaults(location: str, options: dict[str, str]) -> None:
    if "ssl" in options:  # SQLAlchemy's spelling
        options.setdefault("sslmode", options.pop("ssl"))
    if name := options.pop("fallback_application_name", None):
        options.setdefault("application_name", os.environ.get("PGAPPNAME", name))
    options.pop("client_encoding", None)  # asyncpg and the server agree on one by themselves.
    has_several = len(_hosts_in(location, options)) > 1 or "," in options.get("hostaddr", "")
    if has_several and "PGTARGETSESSIONATTRS" not in os.environ:
        # Or the first host that answers would be chosen, even after it has become a standby.
        options.setdefault("target_session_attrs", "read-write")
    if options.get("sslrootcert") == "system":
        mode = options.setdefault("sslmode", os.environ.get("PGSSLMODE", "verify-full"))
        if mode != "verify-full":  # Anyone can get a certificate from a public authority.
            raise ConfigurationError("sslrootcert=system needs sslmode=verify-full; use that")
        if (bundle := ssl.get_default_verify_paths().cafile) is None:
            raise ConfigurationError(
                "sslrootcert=system found no file of authorities; name one, or set SSL_CERT_FILE"
            )
        options["sslrootcert"] = bundle


def _take_number(options: dict[str, str], name: str, default: float) -> float:
    try:
        if -(2**31) < (number := float(options.pop(name, default))) < 2**31:
            return number
    except ValueError:
        pass
    raise ConfigurationError(f"the option {name} is not valid; use a whole number")


def _take_socket_options(options: dict[str, str]) -> list[tuple[int, int, int]]:
    keeps_alive = _take_number(options, "keepalives", 1) != 0
    settings = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, int(keeps_alive))]
    for name, constant in _TCP_OPTIONS.items():
        if (value := int(_take_number(options, name, 0))) > 0 and hasattr(socket, constant):
            settings.append((socket.IPPROTO_TCP, getattr(socket, constant), value))
    return settings


def _hosts_in(location: str, options: dict[str, str]) -> list[str]:
    listed = location.rpartition("@")[2].partition("/")[0] or options.get("host", "")
    return [
        each[1:].partition("]")[0] if each.startswith("[") else unquote(each.partition(":")[0])
        for each in listed.split(",")
        if each
    ]


def _pair(hosts: list[str], hostaddr: str) -> dict[str, str]:
    try:
        pairs = {
            (host, str(ip_address(address)) if address else host)
            for host, address in zip(hosts, hostaddr.split(","), strict=True)
        }
    except ValueError:
        pairs = set()
    if len(pairs) != len(set(hosts)) or not all(h and not h.startswith("/") for h in hosts):
        raise ConfigurationError("hostaddr is not valid; give one IP address for each host's name")
    return dict(pairs)
