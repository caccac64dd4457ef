"""`memory://` is a new queue each time; `memory://name` is one for the whole process."""

from .driver import MemoryDriver

__all__ = ["MemoryDriver"]
