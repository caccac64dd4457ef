"""A function's arguments to JSON, and back to their annotated types."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from inspect import Parameter
from typing import Any, get_origin, get_type_hints

import msgspec

from .._core.errors import ConfigurationError, InvalidMessage
from .._core.payload_types import is_the_same, to_model, without_values

_MANY = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
#: How a subclass's value becomes a plain one. `str(value)` would obey the subclass's `__str__`.
_SCALARS: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
}


class Arguments:
    """Encodes, decodes and checks the arguments of one job, by its function's signature."""

    def __init__(self, function: Callable[..., object], job: str) -> None:
        self._function = function
        self._job = job
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        self.names = frozenset(self._signature.parameters)
        self.required = [p.name for p in parameters if p.default is p.empty and p.kind not in _MANY]
        self._are_keywords = all(
            p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters
        )

    @cached_property
    def types(self) -> dict[str, Any]:
        """Found when first needed, since an annotation may name a class that is defined later."""
        try:
            hints = get_type_hints(_annotated_part(self._function), include_extras=True)
        except NameError as error:
            raise ConfigurationError(
                f"job {self._job!r}: an annotation cannot be resolved, since {error}; "
                "import that name at the top of its module"
            ) from None
        types = {}
        for name, parameter in self._signature.parameters.items():
            kind: Any = hints.get(name, Any)
            kind = Any if kind is object else kind
            if parameter.kind in _MANY:
                kind = tuple[kind, ...] if parameter.kind is _MANY[0] else dict[str, kind]
            types[name] = kind
        return types

    @cached_property
    def _decoders(self) -> dict[str, Callable[[msgspec.Raw], Any]]:
        decoders: dict[str, Callable[[msgspec.Raw], Any]] = {}
        for name, kind in self.types.items():
            try:
                decoders[name] = msgspec.json.Decoder(kind, dec_hook=_from_json).decode
            except TypeError as error:
                raise ConfigurationError(
                    f"job {self._job!r}: parameter {name!r} could not be read from JSON: {error}"
                ) from None
        return decoders

    def by_name(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return self._signature.bind_partial(*args, **kwargs).arguments
        except TypeError as error:
            raise InvalidMessage(f"job {self._job!r}: {error}") from None

    def encode(self, name: str, value: Any) -> msgspec.Raw:
        """Raises unless the job would get this very value back."""
        data = to_json(value, f"job {self._job!r}: argument {name!r}")
        if not is_the_same(value, self.decode_one(name, data)):
            raise InvalidMessage(
                f"job {self._job!r}: argument {name!r}, a {type(value).__name__}, would not come "
                "back equal; annotate the parameter with its exact type, or pass JSON data"
            )
        return data

    def check_item(self, name: str, item: Any) -> None:
        """As `encode`, for one item of a list. Other types can be checked only when whole."""
        kind = self.types.get(name)
        if (get_origin(kind) or kind) in (list, Sequence, Any):
            self.encode(name, [item])

    def decode_one(self, name: str, data: msgspec.Raw) -> Any:
        if name not in self._decoders:
            raise InvalidMessage(f"job {self._job!r} has no parameter {name!r}")
        try:
            return self._decoders[name](data)
        except (ValueError, RecursionError) as error:
            reason = without_values(error)
            raise InvalidMessage(f"job {self._job!r}: argument {name!r}: {reason}") from None

    def decode(self, stored: Mapping[str, msgspec.Raw]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        values = {name: self.decode_one(name, data) for name, data in stored.items()}
        self.check_complete(values)
        if self._are_keywords:
            return (), values
        bound = self._signature.bind_partial()
        bound.arguments.update(values)
        bound.apply_defaults()
        return bound.args, bound.kwargs

    def check_complete(self, given: Mapping[str, object]) -> None:
        for name in self.required:
            if name not in given:
                raise InvalidMessage(f"job {self._job!r}: argument {name!r} is missing")


def to_json(value: Any, what: str) -> msgspec.Raw:
    try:
        return msgspec.Raw(_encode(value))
    except _DatabaseObject as error:
        raise InvalidMessage(f"{what} {error}") from None
    except Exception:  # an encoder's own words may quote the value
        raise InvalidMessage(
            f"{what}, a {type(value).__name__}, has no JSON form; use JSON data, datetimes, "
            "dataclasses or pydantic models"
        ) from None


class _DatabaseObject(Exception):
    """It would be out of date by the time that its job runs."""


def _to_plain(value: Any) -> Any:
    """The hook for what msgspec cannot encode by itself."""
    if _is_djangos(value, "db.models", "Model"):
        raise _DatabaseObject(
            f"holds an instance of the model {value.__class__.__name__}; "
            "pass its primary key, `.pk`, and fetch it in the job"
        )
    if _is_djangos(value, "db.models", "QuerySet") or _is_djangos(value, "db.models", "Manager"):
        raise _DatabaseObject(
            f"holds a {value.__class__.__name__}; pass its primary keys, "
            '`list(rows.values_list("pk", flat=True))`, and fetch them in the job'
        )
    if _is_djangos(value, "utils.functional", "Promise"):  # such as a lazy translation
        return str(value)
    for scalar, to_scalar in _SCALARS.items():
        if isinstance(value, scalar):
            return to_scalar(value)
    return value.model_dump(mode="json", by_alias=True, round_trip=True)


def _from_json(kind: Any, data: Any) -> Any:
    """The hook for an annotation that msgspec cannot decode by itself."""
    for scalar in _SCALARS:
        if scalar in getattr(kind, "__mro__", ()):
            plain: object = msgspec.convert(data, scalar)
            try:
                return kind(plain)
            except Exception:  # Its own words may quote the value.
                raise ValueError(f"it is not a valid {kind.__name__}") from None
    return to_model(kind, data)


def _is_djangos(value: object, module: str, name: str) -> bool:
    """A program that has such a value has imported its class already."""
    return isinstance(value, getattr(sys.modules.get(f"django.{module}"), name, ()))


_encode = msgspec.json.Encoder(enc_hook=_to_plain).encode


def _annotated_part(function: Any) -> Any:
    while hasattr(function, "func"):  # a functools.partial
        function = function.func
    return function if inspect.isroutine(function) else function.__call__
