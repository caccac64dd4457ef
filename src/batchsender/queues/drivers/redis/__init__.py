"""`redis://` and `rediss://`. Each step is one call of `steps.lua`, whatever the batch's size."""

from .driver import RedisDriver

__all__ = ["RedisDriver"]
