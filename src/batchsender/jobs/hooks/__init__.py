"""Ready-made hooks. Each is told its file, host and recipients here, and never by a message."""

from .files import append_output, write_output
from .mail import MailServer, email_output
from .web import ping

__all__ = ["MailServer", "append_output", "email_output", "ping", "write_output"]
