"""Any HTTP endpoint that takes JSON. Needs the `http` extra."""

from ...toolkit import needs_extra

with needs_extra("http"):
    from .handler import HttpHandler
    from .reply import Reply

__all__ = ["HttpHandler", "Reply"]
