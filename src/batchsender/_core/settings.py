"""The sender's settings, and how they are read from a mapping or the environment."""

import difflib
import math
import os
from collections.abc import Collection, Mapping
from configparser import ConfigParser
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, Self, TypedDict

import msgspec

from .errors import ConfigurationError

Count = Annotated[int, msgspec.Meta(ge=1)]
Seconds = Annotated[float, msgspec.Meta(ge=0)]
PositiveSeconds = Annotated[float, msgspec.Meta(gt=0)]
Rate = Annotated[float, msgspec.Meta(gt=0, le=1e12)]

#: The bytes in a mebibyte.
MIB = 1024 * 1024

_COMMAND_LINE_VARIABLES = (
    "URL CHANNEL PREFIX CONFIG "
    "CONCURRENCY TRIES LEASE MAX_MESSAGES MAX_MEMORY MAX_IDLE METRICS_PORT ORDERED QUIET"
)


@dataclass(frozen=True, kw_only=True)
class RetryPolicy:
    """When a failed message is tried again, and when it is given up. Times are in seconds."""

    #: Give a message up after this many attempts, even in an outage.
    max_attempts: Count | None = None
    #: While a channel or its destination fails, give up its messages that are older than this.
    max_age: PositiveSeconds | None = None
    #: Give up a message that fails alone for this long while others are sent. None never does.
    stuck_after: PositiveSeconds | None = 300
    #: The first backoff. It doubles with each failure in a row.
    initial_delay: Seconds = 0.1
    #: The longest backoff.
    max_delay: Seconds = 5

    def __post_init__(self) -> None:
        validate(self)

    def delay(self, failures: int, jitter: float) -> float:
        """Return the wait after that many failures in a row.

        `jitter` runs from 0, for half of the backoff, to 1, for all of it.
        """
        doublings = min(failures - 1, 64)  # a long outage must not overflow a float
        return min(self.initial_delay * 2.0**doublings, self.max_delay) * (1 + jitter) / 2


@dataclass(frozen=True, kw_only=True)
class SenderSettings:
    """Limits and timing for one sender. Times are in seconds."""

    #: The number of slots: handler calls at once, over all channels.
    max_concurrency: Count = 8
    #: The most messages in one batch. The handler's own limits hold too.
    requests_per_worker: Count = 500
    #: How long a channel waits for a fuller batch.
    linger: Seconds = 0
    #: The least time between two partial batches of one channel.
    min_batch_interval: Seconds = 0.01
    #: The most pending messages in each channel.
    max_pending: Count = 100_000
    #: The most memory for the pending messages of each channel.
    max_pending_bytes: Count = 64 * MIB
    #: The most pending messages over all channels.
    max_total_pending: Count = 1_000_000
    #: The most memory for the pending messages of all channels.
    max_total_bytes: Count = 256 * MIB
    #: The size limit of the spool, if there is one.
    max_spool_bytes: Annotated[int, msgspec.Meta(ge=MIB)] = 1024 * MIB
    #: The most channels. At the limit, the channel that has been idle longest is forgotten.
    max_channels: Count = 10_000
    #: What `enqueue` does when there is no room. A message that is dropped is given up.
    when_full: Literal["raise", "drop_newest", "drop_oldest"] = "raise"
    #: When failed messages are retried, and when they are given up.
    retry: RetryPolicy = field(default_factory=RetryPolicy)
    #: The time limit for each call of a handler or of `on_failure`.
    handler_timeout: PositiveSeconds = 30
    #: How long a close goes on sending, and how long a wait with no timeout tolerates failures.
    shutdown_timeout: Seconds = 10
    #: If False, the sender's three cumulative counts read 0, and its histograms stay empty.
    statistics_enabled: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.retry, RetryPolicy):
            raise ConfigurationError(
                "retry must be a RetryPolicy; for a mapping, use SenderSettings.from_mapping()"
            )
        validate(self)

    @classmethod
    def from_mapping(cls, section: Mapping[str, Any]) -> Self:
        """Read a section of a TOML, JSON, YAML or INI file.

        The retry policy is a mapping under `retry`, or flat keys such as `retry_max_attempts`.
        """
        flat = dict(section)
        retry = flat.pop("retry", {})
        if isinstance(retry, RetryPolicy):
            retry = vars(retry)
        if not isinstance(retry, Mapping):
            raise ConfigurationError("retry must be a mapping, such as {'max_attempts': 5}")
        flat.update({f"retry.{key}": value for key, value in retry.items()})
        return cls._parse(flat, {**_PATHS, **{path: path for path in _PATHS.values()}})

    @classmethod
    def from_env(cls, prefix: str = "BATCHSENDER_") -> Self:
        """Read `BATCHSENDER_MAX_CONCURRENCY`, `BATCHSENDER_RETRY_MAX_ATTEMPTS` and so on."""
        given = {name: text for name, text in os.environ.items() if name.startswith(prefix)}
        for name in _COMMAND_LINE_VARIABLES.split():
            given.pop(f"BATCHSENDER_{name}", None)
        return cls._parse(given, {prefix + key.upper(): path for key, path in _PATHS.items()})

    @classmethod
    def _parse(cls, given: Mapping[str, Any], paths: Mapping[str, str]) -> Self:
        values: dict[str, dict[str, Any]] = {"": {}, "retry": {}}
        for key, value in given.items():
            check_name(key, paths)
            owner, _, name = paths[key].rpartition(".")
            if value != "":  # as an unset variable in a template leaves it
                values[owner][name] = _convert(key, value, _TYPES[paths[key]], strict=False)
        return cls(retry=RetryPolicy(**values["retry"]), **values[""])


class DestinationOptions(TypedDict, total=False):
    """The keyword options of `add_message_handler`, which hold for that one destination.

    An option that is left out, or None, keeps its default.
    """

    max_concurrency: int | None
    requests_per_worker: int | None
    linger: float | None
    min_batch_interval: float | None
    handler_timeout: float | None
    retry: RetryPolicy | None
    max_calls_per_second: float | None
    max_messages_per_second: float | None


@dataclass(frozen=True, kw_only=True)
class DestinationSettings:
    """The settings in force for one destination: its own options, and else those of its owner."""

    max_concurrency: Count
    requests_per_worker: Count
    handler_timeout: PositiveSeconds
    retry: RetryPolicy
    linger: Seconds = 0
    min_batch_interval: Seconds = 0
    max_calls_per_second: Rate | None = None
    max_messages_per_second: Rate | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.retry, RetryPolicy):
            raise ConfigurationError("retry must be a RetryPolicy")
        validate(self)

    @classmethod
    def defaults_of(cls, settings: SenderSettings) -> Self:
        shared = {each.name for each in fields(cls)} & vars(settings).keys()
        return cls(**{name: getattr(settings, name) for name in shared})


def merge_options(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Join the options of one handler that is added for several channels."""
    merged = dict(earlier)
    for name, value in given.items():
        check_name(name, DestinationOptions.__annotations__)
        if value is not None and merged.setdefault(name, value) != value:
            raise ConfigurationError(
                f"this handler was added with {name}={merged[name]!r}, which holds for all of its "
                "channels; leave it out here, or make a second handler"
            )
    return merged


def check_channel(channel: str) -> None:
    if not isinstance(channel, str) or not channel:
        raise ConfigurationError(f"channel={channel!r} is not valid; use a name such as 'events'")


def check_weight(channel: str, weight: float) -> None:
    check_channel(channel)
    if not isinstance(weight, int | float) or not 0 < weight < math.inf:
        raise ConfigurationError(f"weight={weight!r} is not valid; use a number above 0")


def check_name(key: str, known: Collection[str]) -> None:
    if key not in known:
        similar = difflib.get_close_matches(str(key), known, n=1)
        hint = f"did you mean {similar[0]}?" if similar else f"use {', '.join(known)}"
        raise ConfigurationError(f"{key} is not a setting; {hint}")


def validate(settings: Any) -> None:
    for setting in fields(settings):
        _convert(setting.name, getattr(settings, setting.name), setting.type, strict=True)


def _convert(key: str, value: object, expected: Any, *, strict: bool) -> Any:
    if isinstance(value, str) and not strict:
        value = value.strip().lower()
        if value == "none":
            value = None
        elif expected is bool:
            value = ConfigParser.BOOLEAN_STATES.get(value, value)
    try:
        return msgspec.convert(value, expected, strict=strict)
    except msgspec.ValidationError as error:
        choices = getattr(expected, "__args__", ())
        remedy = f"use one of {choices}" if choices and isinstance(choices[0], str) else error
        raise ConfigurationError(f"{key}={value!r} is not valid: {remedy}") from None


_TYPES = {
    **{setting.name: setting.type for setting in fields(SenderSettings) if setting.name != "retry"},
    **{f"retry.{setting.name}": setting.type for setting in fields(RetryPolicy)},
}
_PATHS = {path.replace(".", "_"): path for path in _TYPES}
