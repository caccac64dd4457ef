"""Sends a job's output by e-mail."""

import smtplib
import ssl
from collections.abc import Sequence
from contextlib import closing, suppress
from email.headerregistry import Address
from email.message import EmailMessage
from email.policy import SMTP
from email.utils import formatdate, make_msgid
from typing import cast
from urllib.parse import unquote, urlsplit

from ..._core.errors import ConfigurationError, DestinationError
from ..._core.handler import describe
from ..._core.message import printable
from ..context import RunningJob
from ..hook_set import Hook
from .when import Limited, When

SILENCE_SECONDS = 20.0

_PORTS = {"smtp": 25, "smtps": 465}
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")


class MailServer:
    """An SMTP server, for `email_output`. The constructor does no I/O.

    Use `smtp://user:password@host:587` for STARTTLS, or `smtps://` for TLS from the start.

    TLS with a valid certificate is required, except for a server on this machine with no login.
    `tls` overrides that rule, but a password is never sent without TLS.
    """

    def __init__(
        self, url: str, *, tls: bool | None = None, ssl_context: ssl.SSLContext | None = None
    ) -> None:
        try:
            parts = urlsplit(url)
            self._port = parts.port or _PORTS[parts.scheme]
            self._user, self._password = (
                unquote(parts.username or ""),
                unquote(parts.password or ""),
            )
            rest = parts.path.strip("/") + parts.query + parts.fragment
            if parts.scheme not in _PORTS or not parts.hostname or rest:
                raise ValueError
            if not (self._user + self._password).isascii() or (self._password and not self._user):
                raise ValueError
        except (AttributeError, KeyError, TypeError, ValueError):  # these may quote the password
            raise ConfigurationError(
                "the mail server's URL is not valid; write smtp://host or "
                "smtp://user:password@host:587, in ASCII with special characters percent-encoded"
            ) from None
        self._host, self._begins_with_tls = parts.hostname, parts.scheme == "smtps"
        needs_tls = bool(self._user or self._begins_with_tls or ssl_context)
        if needs_tls and tls is False:
            raise ConfigurationError("a login, smtps:// or ssl_context needs TLS; drop tls=False")
        self._uses_tls = needs_tls or (self._host not in _THIS_MACHINE if tls is None else tls)
        self._ssl_context = ssl_context

    def send(self, *, sender: str, to: str | Sequence[str], subject: str, text: str) -> None:
        """Send one mail, and block until the server has taken it.

        Raises:
            DestinationError: The server did not take the mail for every recipient.
        """
        mail, author, recipients = EmailMessage(SMTP), _address(sender), _recipients(to)
        mail["From"], mail["To"], mail["Subject"] = author, recipients, subject
        mail["Date"], mail["Message-ID"] = formatdate(), make_msgid(domain=author.domain)
        mail["Auto-Submitted"] = "auto-generated"
        mail.set_content(printable(text), cte="quoted-printable")
        try:
            self._deliver(author.addr_spec, [each.addr_spec for each in recipients], bytes(mail))
        except OSError as error:
            raise DestinationError(f"{self!r} did not take a mail: {_cause(error)}") from None

    def _deliver(self, sender: str, recipients: list[str], mail: bytes) -> None:
        context = self._ssl_context or (ssl.create_default_context() if self._uses_tls else None)
        connection = (
            smtplib.SMTP_SSL(self._host, self._port, timeout=SILENCE_SECONDS, context=context)
            if self._begins_with_tls
            else smtplib.SMTP(self._host, self._port, timeout=SILENCE_SECONDS)
        )
        with closing(connection):
            if self._uses_tls and not self._begins_with_tls:
                connection.starttls(context=context)
            if self._user:
                connection.login(self._user, self._password)
            if refused := connection.sendmail(sender, recipients, mail):
                raise smtplib.SMTPRecipientsRefused(refused)
            with suppress(OSError):  # the mail is taken
                connection.quit()

    def __repr__(self) -> str:
        return f"<MailServer {self._host}:{self._port}>"


def email_output(
    to: str | Sequence[str], *, sender: str, server: MailServer, when: When = "always"
) -> Hook:
    """Return a hook that mails the job's output and any error.

    The subject reads like "Job shop.backup failed".
    """
    recipients = [str(each) for each in _recipients(to)]
    _address(sender)
    if not isinstance(server, MailServer):
        raise ConfigurationError(
            "server must be a MailServer, as in MailServer('smtp://localhost')"
        )

    def send(job: RunningJob) -> None:
        subject = f"Job {job.name} {'succeeded' if job.error is None else 'failed'}"
        error = "" if job.error is None else f"{describe(job.error)}\n"
        text = f"Attempt {job.attempt} of {job.id}\n{error}\n{job.output}"
        server.send(sender=sender, to=recipients, subject=subject, text=text)

    return Limited(send, when)


def _recipients(to: str | Sequence[str]) -> list[Address]:
    return [_address(each) for each in ([to] if isinstance(to, str) or not to else to)]


def _address(address: object) -> Address:
    """Raises unless it is exactly one address."""
    if isinstance(address, str) and address.isprintable():
        with suppress(Exception):  # the parser raises many kinds
            header = SMTP.header_factory("To", address)
            [parsed] = header.addresses
            if parsed.domain and parsed.addr_spec.isascii() and not header.defects:
                return cast(Address, parsed)
    raise ConfigurationError(
        "a mail address is not valid; write 'ops@example.com' or 'Ops <ops@example.com>', "
        "in ASCII, and give several recipients as a list"
    )


def _cause(error: OSError) -> str:
    """Not the server's words, which may quote the login or an address."""
    if isinstance(error, smtplib.SMTPResponseException):
        return f"{type(error).__name__} {error.smtp_code}"
    if isinstance(error, smtplib.SMTPRecipientsRefused):
        return f"it refused {len(error.recipients)} recipient(s)"
    return describe(error)
