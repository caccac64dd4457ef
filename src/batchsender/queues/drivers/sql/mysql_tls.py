"""The TLS options of MySQL's own clients, for asyncmy.

MySQL 8's default login sends a password only over TLS. So TLS is used wherever the server has it.
"""

import ssl
from typing import Any

from sqlalchemy import Dialect, Engine, event

from ...._core.errors import ConfigurationError
from .client_options import ClientOptions

_MODES = ("DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY")
_FILES = ("ssl_ca", "ssl_capath", "ssl_cert", "ssl_key", "ssl_crl")
#: Other clients' switches, each with the mode that it means when on and when off.
_SWITCHES = {
    "ssl_disabled": ("DISABLED", None),
    "ssl_verify_identity": ("VERIFY_IDENTITY", None),
    "ssl_check_hostname": ("VERIFY_IDENTITY", "VERIFY_CA"),
    "ssl_verify_cert": ("VERIFY_CA", "REQUIRED"),
    "ssl": ("VERIFY_IDENTITY", "DISABLED"),
}
#: The other options of asyncmy that a URL can give.
_PLAIN = {"charset", "client_flag", "connect_timeout", "init_command", "program_name"}
_PLAIN |= {"read_default_file", "read_default_group", "read_timeout", "sql_mode", "unix_socket"}
_PLAIN |= {"user", "password", "host", "db", "database", "use_unicode", "local_infile"}
_PLAIN_SWITCHES = ("allow_public_key_retrieval", "enable_cleartext_plugin", "binary_prefix")


class AsyncmyOptions(ClientOptions):
    """It takes from `options` those that SQLAlchemy cannot pass on."""

    def __init__(self, options: dict[str, str]) -> None:
        taken = {
            name.replace("-", "_").replace("sslmode", "ssl_mode"): options.pop(name)
            for name in list(options)
            if name not in _PLAIN
        }
        super().__init__(**{n: _is_on(n, taken.pop(n)) for n in _PLAIN_SWITCHES if n in taken})
        self._files = {name: taken.pop(name) for name in _FILES if name in taken}
        self._ciphers = taken.pop("ssl_cipher", None)
        mode = _take_mode(taken)
        if taken:
            raise ConfigurationError(
                f"a MySQL queue has no option {min(taken)}; see docs/reference/drivers/sql.md"
            )
        names_authorities = not self._files.keys().isdisjoint({"ssl_ca", "ssl_capath", "ssl_crl"})
        if mode is None and (self._files or self._ciphers):
            mode = "VERIFY_IDENTITY"
        elif mode in ("PREFERRED", "REQUIRED") and names_authorities:
            mode = "VERIFY_CA"  # Or the authorities that the URL names would count for nothing.
        # A local socket needs no TLS, and an option file brings its own settings.
        is_settled = not options.keys().isdisjoint(
            {"unix_socket", "read_default_file", "read_default_group"}
        )
        self._mode = mode or ("DISABLED" if is_settled else "PREFERRED")

    def equip(self, engine: Engine) -> None:
        if self._mode != "DISABLED":
            event.listen(engine, "do_connect", self._connect)

    def _connect(self, dialect: Dialect, _: Any, values: Any, arguments: dict[str, Any]) -> Any:
        context = self._new_context()
        try:
            return dialect.connect(*values, **arguments, ssl=context)
        except dialect.loaded_dbapi.OperationalError as error:
            # asyncmy does not ask whether the server has TLS. One that has none breaks off.
            has_no_tls = isinstance(error.__cause__, ssl.SSLError | ConnectionResetError)
            if not (has_no_tls and self._mode == "PREFERRED"):
                raise
        return dialect.connect(*values, **arguments)

    def _new_context(self) -> ssl.SSLContext:
        """For each connection, so that renewed files are read."""
        files, context = self._files, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = self._mode == "VERIFY_IDENTITY"
        if not self._mode.startswith("VERIFY"):
            context.verify_mode = ssl.CERT_NONE
        elif "ssl_ca" in files or "ssl_capath" in files:
            context.load_verify_locations(files.get("ssl_ca"), files.get("ssl_capath"))
        else:
            context.load_default_certs()
        if "ssl_crl" in files:
            context.load_verify_locations(files["ssl_crl"])
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_LEAF
        if "ssl_cert" in files:
            context.load_cert_chain(files["ssl_cert"], files.get("ssl_key"), password="")
        if self._ciphers:
            context.set_ciphers(self._ciphers)
        return context


def _take_mode(options: dict[str, str]) -> str | None:
    """`ssl-mode` decides, or else the first of the switches that says anything."""
    meant = [
        when_on if _is_on(name, options.pop(name)) else when_off
        for name, (when_on, when_off) in _SWITCHES.items()
        if name in options
    ]
    if "ssl_mode" not in options:
        return next(filter(None, meant), None)
    if (mode := options.pop("ssl_mode").upper().replace("-", "_")) not in _MODES:
        raise ConfigurationError(f"ssl-mode is not valid; use one of {', '.join(_MODES)}")
    return mode


def _is_on(name: str, value: str) -> bool:
    if value.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ConfigurationError(f"the option {name} is not valid; use true or false")
    return value.lower() in ("1", "true", "yes", "on")
