"""The default form of a log record: JSON data that keeps the record's structure.

It shares nothing with the caller, so a later change cannot reach it.
"""

import dataclasses
import logging
import math
from collections import deque
from collections.abc import Iterable, Mapping, Set
from datetime import UTC, datetime
from typing import Any

import msgspec

from .._core.codec import DEFAULT_CODEC
from .._core.message import printable

#: Deeper levels are cut off, since encoders and log stores refuse very deep data.
MAX_DEPTH = 64

_NOT_EXTRAS = {*vars(logging.LogRecord("", 0, "", 0, "", (), None)), "message", "asctime"}
_PLAIN_FORMATTER = logging.Formatter()
_SEQUENCES = (list, tuple, Set, deque)


def as_dict(record: logging.LogRecord) -> dict[str, Any]:
    try:
        message = record.getMessage()
    except Exception:
        message = f"{_shown(record.msg)} % {_shown(record.args)}"
    data: dict[str, Any] = {
        "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="microseconds"),
        "level": record.levelname,
        "logger": record.name,
        "message": printable(message),
    }
    # The structure has a key of its own, because a log store allows each key only one type.
    if not isinstance(record.msg, str):
        structure = _as_json_data(record.msg, ())
        if isinstance(structure, dict):
            data["data"] = structure
        elif isinstance(structure, list):
            data["data"] = {"items": structure}
    if record.exc_info and record.exc_info[0]:
        data["exception"] = printable(_PLAIN_FORMATTER.formatException(record.exc_info))
    elif record.exc_text:  # A record from another process has only the text.
        data["exception"] = printable(record.exc_text)
    if record.stack_info:
        data["stack"] = printable(record.stack_info)
    if extras := [item for item in vars(record).items() if item[0] not in _NOT_EXTRAS]:
        data["extra"] = _as_json_object(extras, ())
    return data


def _as_json_data(value: Any, ancestors: tuple[int, ...]) -> Any:
    """Only the parts that have no JSON form become text. `ancestors` are the containers' ids."""
    if type(value) is str:
        return printable(value)
    if value is None or type(value) is bool or (type(value) is int and value.bit_length() <= 64):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else repr(value)
    if id(value) in ancestors:
        return "<cycle>"
    if len(ancestors) >= MAX_DEPTH:
        return "<too deep>"
    ancestors = (*ancestors, id(value))
    try:
        if isinstance(value, Mapping):
            return _as_json_object(list(value.items()), ancestors)
        if isinstance(value, _SEQUENCES):
            return [_as_json_data(member, ancestors) for member in list(value)]
        return _object_as_json_data(value, ancestors)
    except Exception:
        return printable(str.__str__(value) if isinstance(value, str) else _shown(value))


def _object_as_json_data(value: Any, ancestors: tuple[int, ...]) -> Any:
    """As the codec writes it or, if one field prevents that, field by field."""
    try:
        # It goes in a list, since the codec passes bare text and bytes through unchanged.
        return msgspec.json.decode(DEFAULT_CODEC.encode([value], None)[0])[0]
    except Exception:
        if not (names := _field_names(type(value))):
            raise
    return _as_json_object([(name, getattr(value, name)) for name in names], ancestors)


def _field_names(kind: Any) -> list[str]:
    """Those of a dataclass, a msgspec struct, an attrs class or a pydantic model."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if issubclass(kind, msgspec.Struct):
        return list(kind.__struct_fields__)
    if hasattr(kind, "__attrs_attrs__"):
        return [field.name for field in kind.__attrs_attrs__]
    return [name for name, field in getattr(kind, "model_fields", {}).items() if not field.exclude]


def _as_json_object(items: Iterable[tuple[Any, Any]], ancestors: tuple[int, ...]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in items:
        name = _as_json_data(key, ancestors)
        if not isinstance(name, str):
            name = printable(_shown(name if isinstance(name, int) else key))
        unique_name, count = name, 1
        while unique_name in result:  # Two keys can have one text, as 1 and "1" do.
            count += 1
            unique_name = f"{name} ({count})"
        result[unique_name] = _as_json_data(value, ancestors)
    return result


def _shown(value: object) -> str:
    try:
        return repr(value)
    except Exception:
        return f"<{type(value).__name__}>"
