"""The options of a job, or of one dispatch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta, tzinfo
from math import inf
from typing import Any, NamedTuple, TypedDict

import msgspec

from .._core.errors import ConfigurationError, InvalidMessage
from .._core.message import is_unicode
from .._core.payload_types import is_json_data
from .._core.settings import RetryPolicy
from ..queues.delivery import LONGEST_SECONDS, Seconds, When, delivery, set_time
from .schedules import Schedule, schedule_of
from .wire import NO_OPTIONS, Options


class JobOptions(TypedDict, total=False):
    """The options that both `@jobs.job(...)` and `.options(...)` take."""

    channel: str
    #: A name from `Jobs(queues=...)`.
    queue: str
    delay: When
    priority: int
    ttl: When
    timeout: Seconds
    tries: int
    headers: Mapping[str, Any]
    #: Names that were given to `jobs.before`, `jobs.around` or `jobs.after`.
    hooks: Sequence[str]
    #: While a call of this job with the same key waits or runs, a dispatch returns that one's id.
    unique: str | None


class DecoratorOptions(JobOptions, total=False):
    """The options that only `@jobs.job(...)` takes, besides the `JobOptions`."""

    retry: RetryPolicy
    process: bool
    every: Seconds
    cron: str
    #: The time zone for `cron`. The default is UTC.
    timezone: str | tzinfo


class DispatchOptions(JobOptions, total=False):
    """The options that only `.options(...)` takes, besides the `JobOptions`."""

    #: The job is written in this connection's open transaction. It is no part of the stored job.
    connection: object
    #: The moment at which it becomes due. It needs a time zone.
    at: datetime


class Declared(NamedTuple):
    """What a decorator says of how a job runs. It is not stored, so the deployed code decides."""

    timeout: float | None
    tries: int | None
    retry: RetryPolicy | None
    process: bool
    schedule: Schedule | None


def declare(given: DecoratorOptions) -> tuple[Declared, Options]:
    """Part a decorator's options into those for the worker and those for each dispatch."""
    rest: dict[str, Any] = dict(given)
    retry, process = rest.pop("retry", None), rest.pop("process", False)
    schedule = schedule_of(*(rest.pop(name, None) for name in ("every", "cron", "timezone")))
    options = changed(NO_OPTIONS, rest)
    if type(process) is not bool:
        raise ConfigurationError(f"{process=} is not valid; use True or False")
    tries = options.tries
    if retry is not None:
        if not isinstance(retry, RetryPolicy) or retry.max_age:
            raise ConfigurationError("retry must be a RetryPolicy with no max_age; use ttl for age")
        if tries and retry.max_attempts not in (None, tries):
            raise ConfigurationError("tries and the retry's max_attempts differ; give only one")
        tries = tries or retry.max_attempts
        # A first delay above the usual `max_delay` is meant, and must not be cut short.
        retry = replace(retry, max_delay=max(retry.max_delay, retry.initial_delay))
    declared = Declared(options.timeout, tries, retry, process, schedule)
    return declared, msgspec.structs.replace(options, timeout=None, tries=None)


def changed(options: Options, changes: Mapping[str, Any]) -> Options:
    """Headers are added to those that are there; any other option is replaced."""
    if "at" in changes:
        changes = _with_a_delay_for_at(changes)
    values = msgspec.structs.asdict(options)
    for name, value in changes.items():
        if name == "headers" and isinstance(value, Mapping):
            value = {**(options.headers or {}), **value}
            if not is_json_data(value):
                raise ConfigurationError("a job's headers must be JSON data")
        if name in ("retry", "process", "every", "cron", "timezone"):
            raise ConfigurationError(f"{name} cannot be set for one dispatch; give it to @jobs.job")
        if name == "unique" and value is not None:
            value = _checked_key(value)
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


def _with_a_delay_for_at(changes: Mapping[str, Any]) -> dict[str, Any]:
    others = dict(changes)
    moment = others.pop("at")
    if "delay" in others:
        raise ConfigurationError("at and delay both say when the job is due; give only one")
    if not isinstance(moment, datetime | None):
        raise ConfigurationError("at takes a datetime; for seconds or a timedelta, use delay")
    if moment is not None and moment.utcoffset() is None:
        raise ConfigurationError(f"at={moment} has no time zone; give it one, such as tzinfo=UTC")
    return {**others, "delay": moment}


def _checked_key(key: object) -> str:
    if not (isinstance(key, str) and key and is_unicode(key)):
        raise ConfigurationError("unique takes a key of valid text, as in unique=str(order.id)")
    return str.__str__(key)  # JSON cannot hold a subclass, such as an enum's member.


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
