"""Amazon Simple Notification Service. Needs the `sns` extra."""

from ...toolkit import needs_extra

with needs_extra("sns"):
    from .handler import SnsHandler

__all__ = ["SnsHandler"]
