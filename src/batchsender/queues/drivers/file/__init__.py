"""`file:///folder`: a file for each message, and an atomic rename for each change of state."""

from .driver import FileDriver

__all__ = ["FileDriver"]
