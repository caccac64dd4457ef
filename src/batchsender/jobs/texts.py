"""Arguments that come with no types: from a command line, or from a message that a route took."""

import os
from collections.abc import Mapping
from contextlib import suppress
from inspect import Parameter
from typing import Any, get_args

import msgspec

from .._core.errors import InvalidMessage
from .arguments import to_json
from .job import BoundJob, Job
from .wire import Step

Loose = str | bytes | msgspec.Raw  # text, bytes of no known kind, or JSON

BYTES = (bytes, bytes | None)


def takes(job: Job[..., Any], name: str) -> bool:
    """Whether it has a parameter of that very name. `**kwargs` is none."""
    return name in job._arguments.types and name != _catch_all(job)


def bind_loosely(job: Job[..., Any], given: Mapping[str, Loose]) -> BoundJob:
    """Raises InvalidMessage unless each fits its parameter, and none is missing."""
    stored, others, catch_all = {}, {}, _catch_all(job)
    for name, value in given.items():
        if catch_all and not takes(job, name):
            others[name] = as_json(job, name, value)
        else:
            stored[name] = as_json(job, name, value)
    if catch_all and others:
        stored[catch_all] = to_json(others, f"job {job.name!r}: an argument's name")
    job._arguments.check_complete(stored)
    return BoundJob(job._dispatcher, Step(job.name, stored, None, job._options))


def as_json(job: Job[..., Any], name: str, value: Loose) -> msgspec.Raw:
    """Text stays text wherever the annotation allows, so "007" and "null" are safe for a str."""
    arguments, what = job._arguments, f"job {job.name!r}: argument {name[:100]!r}"
    parameter = name if takes(job, name) else _catch_all(job) or name
    kind = arguments.types.get(parameter)
    if is_one_of_many := parameter == _catch_all(job):
        kind = get_args(kind)[1]

    def checked(data: msgspec.Raw) -> msgspec.Raw:
        arguments.decode_one(parameter, to_json({name: data}, what) if is_one_of_many else data)
        return data

    if isinstance(value, msgspec.Raw):
        return checked(value)
    if kind in BYTES:
        return to_json(os.fsencode(value), what)
    try:
        text = value.decode() if isinstance(value, bytes) else value
        literal = msgspec.json.decode(text, type=msgspec.Raw).copy()
    except UnicodeError:
        raise InvalidMessage(f"{what} is not UTF-8; annotate it as bytes") from None
    except (msgspec.DecodeError, RecursionError):
        return checked(to_json(text, what))
    if kind is not Any:
        with suppress(InvalidMessage):
            return checked(to_json(text, what))
    return checked(literal)


def _catch_all(job: Job[..., Any]) -> str | None:
    parameters = job._arguments._signature.parameters.values()
    return next((each.name for each in parameters if each.kind is Parameter.VAR_KEYWORD), None)
