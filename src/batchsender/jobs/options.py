"""The options of a job, or of one dispatch."""

from collections.abc import Mapping
from datetime import timedelta
from math import inf
from typing import Any, TypedDict

import msgspec

from .._core.errors import ConfigurationError, InvalidMessage
from .._core.payload_types import is_json_data
from ..queues.delivery import LONGEST_SECONDS, Seconds, delivery
from .wire import Options


class JobOptions(TypedDict, total=False):
    channel: str
    queue: str  # a name from `Jobs(queues=...)`
    delay: Seconds
    priority: int
    ttl: Seconds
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
        result = msgspec.convert(values, Options)
        headers_of(result)
    except (msgspec.ValidationError, InvalidMessage) as error:
        raise ConfigurationError(f"a job's option is not valid: {error}") from None
    return result


def headers_of(options: Options) -> dict[str, Any]:
    return delivery(
        delay=options.delay, priority=options.priority, ttl=options.ttl, headers=options.headers
    )
