"""A function's arguments to JSON, and back to their annotated types."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from inspect import Parameter
from typing import Any, get_origin, get_type_hints

import msgspec

from .._core.errors import ConfigurationError, InvalidMessage
from .._core.payload_types import is_the_same, to_model, without_values

_MANY = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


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
                decoders[name] = msgspec.json.Decoder(kind, dec_hook=to_model).decode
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
    except Exception:  # an encoder's own words may quote the value
        raise InvalidMessage(
            f"{what}, a {type(value).__name__}, has no JSON form; use JSON data, datetimes, "
            "dataclasses or pydantic models"
        ) from None


def _from_model(value: Any) -> Any:
    return value.model_dump(mode="json", by_alias=True, round_trip=True)


_encode = msgspec.json.Encoder(enc_hook=_from_model).encode


def _annotated_part(function: Any) -> Any:
    while hasattr(function, "func"):  # a functools.partial
        function = function.func
    return function if inspect.isroutine(function) else function.__call__
