"""Any HTTP endpoint that takes JSON. Needs the `http` extra."""

from ..._core.errors import needs_extra

with needs_extra("http"):
    from .handler import HttpHandler

__all__ = ["HttpHandler"]
