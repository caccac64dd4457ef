"""A real SMTP server on a free loopback port, which keeps what it is sent."""

from email import message_from_bytes, policy

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from .processes import free_ports


class Mailbox:
    def __init__(self, **options):
        [self.port] = free_ports(1)
        self.url = f"smtp://127.0.0.1:{self.port}"
        self.mails, self.recipients, self.logins = [], [], []
        self._controller = Controller(
            self,
            "127.0.0.1",
            self.port,
            server_hostname="mailbox",
            ready_timeout=30,
            authenticator=self._log_in,
            auth_require_tls=False,  # so that a password in clear would be seen
            **options,
        )

    def _log_in(self, server, session, envelope, mechanism, given):
        self.logins.append((given.login.decode(), given.password.decode()))
        if given.password.startswith(b"wrong"):
            return AuthResult(success=False, handled=False, message=f"535 {given.password}")
        return AuthResult(success=True)

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("nobody@"):
            return "550 no such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.recipients.append(envelope.rcpt_tos)
        content = envelope.content.replace(b"\r\n", b"\n")
        self.mails.append(message_from_bytes(content, policy=policy.default))
        return "250 OK"

    def __enter__(self):
        self._controller.start()
        return self

    def __exit__(self, *error):
        self._controller.stop()
