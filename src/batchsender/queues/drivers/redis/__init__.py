"""`redis://` and `rediss://`. Each step is one call of a Lua script, whatever the batch's size."""

from .driver import RedisDriver

__all__ = ["RedisDriver"]
