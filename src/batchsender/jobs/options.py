"""The options of a job, or of one dispatch."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from math import inf
from typing import Any, TypedDict

import msgspec

from .._core.errors import ConfigurationError, InvalidMessage
from .._core.payload_types import is_json_data
from ..queues.delivery import LONGEST_SECONDS, Seconds, When, delivery, set_time
from .wire import Options


class JobOptions(TypedDict, total=False):
    channel: str
    queue: str  # a name from `Jobs(queues=...)`
    delay: When
    priority: int
    ttl: When
    timeout: Seconds
    tries: int
    headers: Mapping[str, Any]


class DispatchOptions(JobOptions, total=False):
    #: The job is written in this connection's open transaction. It is no part of the stored job.
    connection: object


def changed(options: Options, changes: Mapping[str, Any]) -> Options:
    """Headers are added to those that are there; any other option is replaced."""
    values = msgspec.structs.asdict(options)
    for name, value in changes.items():
        if name == "headers" and isinstance(value, Mapping):
            value = {**(options.headers or {}), **value}
            if not is_json_data(value):
                raise ConfigurationError("a job's headers must be JSON data")
        values[name] = value.total_seconds() if isinstance(value, timedelta) else value
    if values["timeout"] == inf:  # which JSON cannot hold
        values["timeout"] = LONGEST_SECONDS
    try:
        for name in changes.keys() & {"delay", "ttl"}:
            _keep_a_moment_in_the_headers(values, name)
        result = msgspec.convert(values, Options)
        headers_of(result)
    except (msgspec.ValidationError, InvalidMessage) as error:
        raise ConfigurationError(f"a job's option is not valid: {error}") from None
    return result


def _keep_a_moment_in_the_headers(values: dict[str, Any], name: str) -> None:
    """A stored job's `delay` and `ttl` are seconds, but any worker passes its headers on."""
    moment = values.pop(name) if isinstance(values[name], datetime) else None
    if isinstance(values["headers"], dict | None):  # Anything else is refused by the caller.
        headers = dict(values["headers"] or {})
        set_time(headers, name, moment)
        values["headers"] = headers or None


def headers_of(options: Options) -> dict[str, Any]:
    return delivery(
        delay=options.delay, priority=options.priority, ttl=options.ttl, headers=options.headers
    )
