"""From a URL to its driver."""

import inspect
from contextlib import nullcontext
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from .._core.codec import DEFAULT_CODEC, MAX_UNPACKED_BYTES, Codec
from .._core.errors import ConfigurationError, needs_extra
from .connection import Connection
from .driver import Driver
from .errors import Unsupported
from .queue import Queue

#: The queue that is used when none is named: a SQLite file in the working directory.
DEFAULT_URL = "sqlite:///queue.db"
ENTRY_POINT_GROUP = "batchsender.drivers"

_BUILT_IN = {
    scheme: f"{__package__}.drivers.{target}"
    for target, schemes in {
        "sqlite:SQLiteDriver": "sqlite",
        "memory:MemoryDriver": "memory",
        "file:FileDriver": "file",
        "redis:RedisDriver": "redis rediss",
        "amqp:AmqpDriver": "amqp amqps",
        "sql:SqlDriver": "postgresql postgres mysql mariadb",
        "sqs:SqsDriver": "sqs",
        "azure:AzureDriver": "azure",
        "beanstalk:BeanstalkDriver": "beanstalk",
    }.items()
    for scheme in schemes.split()
}
# These share a driver, whose own extra brings no client.
_SQL_EXTRAS = {
    **dict.fromkeys(["postgresql", "postgres", "asyncpg"], "postgresql"),
    **dict.fromkeys(["mysql", "mariadb", "asyncmy"], "mysql"),
}


def open_queue(
    url: str = DEFAULT_URL,
    *,
    prefix: str = "",
    codec: Codec = DEFAULT_CODEC,
    max_unpacked_bytes: int = MAX_UNPACKED_BYTES,
    **options: Any,
) -> Queue:
    """Return the queue at `url`. This does no I/O: the queue connects when it is first used.

    Args:
        url: Its scheme chooses the driver, as in `redis://localhost`.
        prefix: Goes before each channel's name in the service, to keep environments apart.
        codec: Encodes the payloads that are published.
        max_unpacked_bytes: The most that one compressed message may unpack to.
        **options: For the driver.

    Raises:
        ConfigurationError: The URL or an option is not valid.
    """
    driver_type = _driver_for(url)
    try:
        inspect.signature(driver_type).bind(url, **options)
    except TypeError as error:
        raise ConfigurationError(
            f"{driver_type.__name__} {error}; see docs/how-to/queues.md"
        ) from None
    return Queue(Connection(driver_type(url, **options), url), prefix, codec, max_unpacked_bytes)


def _driver_for(url: str) -> Any:
    scheme, separator, _ = url.partition("://") if isinstance(url, str) else ("", "", "")
    scheme = scheme.lower()
    if scheme == "sync":
        raise Unsupported("sync:// runs each job as it is dispatched, so there is no stored queue")
    target = _BUILT_IN.get(scheme)
    if target is None:
        plugins = {each.name: each.value for each in entry_points(group=ENTRY_POINT_GROUP)}
        # SQLAlchemy's way to name a client, as in postgresql+asyncpg
        target = plugins.get(scheme) or ("+" in scheme and _BUILT_IN["postgresql"]) or None
        if target is None or not separator:
            known = ", ".join(f"{name}://" for name in [*_BUILT_IN, *plugins])
            raise ConfigurationError(f"the queue's URL must begin with one of {known}")
    extra = _SQL_EXTRAS.get(scheme.rpartition("+")[2])
    with needs_extra(extra) if extra else nullcontext():
        driver_type = EntryPoint(scheme, target, ENTRY_POINT_GROUP).load()
    if not (isinstance(driver_type, type) and issubclass(driver_type, Driver)):
        raise ConfigurationError(f"{target}, the plugin for {scheme}://, is no Driver subclass")
    return driver_type
