"""The type that a channel's payloads have, and how a stored payload becomes one again."""

import inspect
import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache, cached_property
from typing import Any, get_args, get_origin, get_type_hints

import msgspec

from .codec import decode, kind_of
from .errors import ConfigurationError, InvalidMessage
from .message import Format, Message
from .settings import check_channel

_QUOTED_VALUE = re.compile(r"(?<=Invalid enum value) .*?(?= - at `\$[^`]*`$|$)")  # by msgspec


class PayloadType:
    """Owns the decoder for one type. It never changes, so any thread may use it."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        self.name = kind.__name__ if isinstance(kind, type) else str(kind)
        #: What `isinstance` can check of it.
        self.classes: Any = (int, float) if kind is float else kind
        try:
            isinstance(None, self.classes)
        except TypeError:  # Such as a TypedDict or `list[int]`.
            self.classes = object

    def refusal(self, payload: object, channel: str) -> InvalidMessage:
        return InvalidMessage(
            f"channel {channel!r} takes a {self.name}, not a {type(payload).__name__}; "
            "convert it first"
        )

    @cached_property
    def _decode_json(self) -> Callable[[bytes], Any]:
        """Made when first needed, since a type that is never stored need have no JSON form."""
        try:
            return msgspec.json.Decoder(self.kind, dec_hook=to_model).decode
        except TypeError as error:
            raise InvalidMessage(f"a {self.name} cannot be made from JSON: {error}") from None

    def decode(self, body: bytes, body_format: Format) -> Any:
        """Raises InvalidMessage if the body is not of this type."""
        is_plain_json = kind_of(body_format.content_type) == "json"
        try:
            if is_plain_json and not body_format.content_encoding:
                return self._decode_json(body)
            return msgspec.convert(decode(body, body_format), self.kind, dec_hook=to_model)
        except (msgspec.DecodeError, RecursionError) as error:
            reason = without_values(error)
            raise InvalidMessage(f"its payload is not a {self.name}: {reason}") from None


def declare(types: dict[str, PayloadType], channel: str, kind: Any) -> PayloadType:
    """Give the channel its type, unless it has that one already."""
    check_channel(channel)
    if (
        not isinstance(kind, type)
        and get_origin(kind) is None
        and not hasattr(kind, "__supertype__")
    ):
        raise ConfigurationError(f"a channel's type is a class, not a {type(kind).__name__}")
    payload_type = types.setdefault(channel, PayloadType(kind))
    if payload_type.kind != kind:
        raise ConfigurationError(
            f"channel {channel!r} has the type {payload_type.name} already; give each channel one"
        )
    return payload_type


def without_values(error: BaseException) -> str:
    """A decoder's error, less any part of the payload that it quotes."""
    return _QUOTED_VALUE.sub("", str(error))


def to_model(kind: Any, data: Any) -> Any:
    """The hook by which msgspec makes a pydantic model."""
    if not hasattr(kind, "model_validate_json"):
        raise TypeError(f"a {getattr(kind, '__name__', kind)} cannot be made from JSON")
    try:
        return kind.model_validate_json(msgspec.json.encode(data), **_by_name_too(kind))
    except ValueError as error:  # pydantic's own words quote the values.
        problems = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()]  # type: ignore[attr-defined]
        raise ValueError("; ".join(problems)) from None


@cache
def _by_name_too(model: Any) -> dict[str, bool]:
    """`JsonCodec` writes the names of fields, not their aliases. pydantic 2.11 can read either."""
    parameters = inspect.signature(model.model_validate_json).parameters
    return {"by_name": True} if "by_name" in parameters else {}


def is_the_same(given: Any, back: Any) -> bool:
    """JSON data may stand for any type that it fits, as it does on the command line."""
    if given == back:
        return True
    if isinstance(given, list | tuple) and isinstance(back, list | tuple):
        return type(given) in (list, tuple, type(back)) and all(map(is_the_same, given, back))
    if isinstance(given, dict) and isinstance(back, dict):
        if all(type(key) is str for key in given):  # which may stand for numbers or dates
            return len(given) == len(back) and all(map(is_the_same, given.values(), back.values()))
        has_its_keys = given.keys() == back.keys()
        return has_its_keys and all(is_the_same(each, back[key]) for key, each in given.items())
    if is_dataclass(back) and type(given) in (dict, type(back)):
        parts, known = given if type(given) is dict else _fields_of(given), _fields_of(back)
        return all(name in known and is_the_same(parts[name], known[name]) for name in parts)
    if is_json_data(given):
        return not isinstance(back, bytes | bytearray)  # the text would be read as base64
    has_no_equality = not any("__eq__" in vars(kind) for kind in type(given).__mro__[:-1])
    return type(given) is type(back) and has_no_equality


def _fields_of(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name, None) for field in fields(value)}


def is_json_data(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(is_json_data, value))
    if type(value) is dict:
        return all(type(key) is str and is_json_data(each) for key, each in value.items())
    return (
        value is None
        or type(value) in (str, int, bool)
        or (type(value) is float and value - value == 0)
    )


def annotated_on(function: Any) -> PayloadType | None:
    """The `Click` of a function whose batch is annotated as `list[Message[Click]]`."""
    try:
        batch = next(iter(inspect.signature(function).parameters.values())).annotation
    except (ValueError, StopIteration):  # It is written in C, or takes nothing.
        return None
    if isinstance(batch, str):
        batch = _evaluate(batch, function) if "Message[" in batch else None
    for item in get_args(batch):
        if get_origin(item) is Message and (kind := get_args(item)[0]) not in (Any, object):
            return PayloadType(kind)
    return None


def _evaluate(annotation: str, function: Any) -> Any:
    while hasattr(function, "func"):  # It is a functools.partial.
        function = function.func
    function = inspect.unwrap(function if inspect.isroutine(function) else function.__call__)
    holder = type("Holder", (), {"__annotations__": {"batch": annotation}})
    try:
        return get_type_hints(holder, function.__globals__)["batch"]
    except NameError as error:
        raise ConfigurationError(
            f"the handler's annotation {annotation} cannot be resolved, since {error}; "
            "import that name at the top of its module"
        ) from None
