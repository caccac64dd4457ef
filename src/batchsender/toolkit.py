"""Helpers for writing a handler. The built-in handlers use these and the package's top level."""

from ._core.codec import BINARY, DEFAULT_CODEC, JSON, TEXT, decompress, kind_of
from ._core.delivery_headers import DELAY, DELIVERY_HEADERS, DUE_AT, EXPIRES_AT, PRIORITY, TTL
from ._core.errors import needs_extra
from ._core.event_time import event_time
from ._core.forks import keep_inherited, renew_after_fork
from ._core.handler import NO_LIMIT, clear_marks, describe, mark_failed, marked
from ._core.message import has_callers_headers, ids_of, is_unicode
from ._core.settings import MIB

__all__ = [
    "BINARY",
    "DEFAULT_CODEC",
    "DELAY",
    "DELIVERY_HEADERS",
    "DUE_AT",
    "EXPIRES_AT",
    "JSON",
    "MIB",
    "NO_LIMIT",
    "PRIORITY",
    "TEXT",
    "TTL",
    "clear_marks",
    "decompress",
    "describe",
    "event_time",
    "has_callers_headers",
    "ids_of",
    "is_unicode",
    "keep_inherited",
    "kind_of",
    "mark_failed",
    "marked",
    "needs_extra",
    "renew_after_fork",
]
