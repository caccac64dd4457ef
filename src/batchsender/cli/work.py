"""`work`: run a worker until it has a reason to stop."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from .._core.errors import ConfigurationError
from ..jobs import endings
from ..queues import Unsupported, Worker
from ..queues.worker.settings import USUAL_TRIES
from .commands import ARGUMENTS, F, Seconds, command, without_a_list_of_channels
from .config import Config, parse_size
from .terminal import counted, logging_to_stderr, say_json
from .workers import worker_for

LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"

logger = logging.getLogger("batchsender.work")


def _setting(name: str, kind: Any, metavar: str, explanation: str) -> Callable[[F], F]:
    variable = "BATCHSENDER_" + name.removeprefix("--").replace("-", "_").upper()
    return click.option(name, type=kind, metavar=metavar, envvar=variable, help=explanation)


def _parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError("write a port such as 9100, or a host and port such as 0.0.0.0:9100")
    return host.strip("[]") or "127.0.0.1", int(port)


@command
@click.argument("target", metavar="[MODULE:OBJECT]", required=False)
@click.option("--once", is_flag=True, help="Wait for one message, handle it, and stop.")
@_setting("--max-messages", click.IntRange(1), "N", "Stop after this many.")
@_setting("--max-memory", parse_size, "SIZE", "Stop past this, as in 512MB; a bare number is MiB.")
@_setting("--max-idle", Seconds(min=0), "SECONDS", "Stop after this long with nothing to do.")
@_setting(
    "--lease", Seconds(min=0.1), "SECONDS", "How long a dead worker keeps a message (default: 30)."
)
@_setting(
    "--tries",
    click.IntRange(1),
    "N",
    f"Attempts before a message is set aside (default: {USUAL_TRIES}).",
)
@_setting("--concurrency", click.IntRange(1), "N", "Handler calls at once (default: 3).")
@_setting(
    "--metrics-port", _parse_address, "[HOST:]PORT", "Serve Prometheus metrics (default: loopback)."
)
@click.option(
    "--ordered",
    is_flag=True,
    envvar="BATCHSENDER_ORDERED",
    help="Keep the order of each key; needs a PostgreSQL or SQLite queue.",
)
@click.option(
    "--quiet",
    is_flag=True,
    envvar="BATCHSENDER_QUIET",
    help="Log an attempt at a job only if it goes wrong.",
)
@click.option("--reload", is_flag=True, help="Restart when a Python file changes; for development.")
def work(
    config: Config,
    target: str | None,
    once: bool,
    ordered: bool,
    quiet: bool,
    reload: bool,
    metrics_port: tuple[str, int] | None,
    **settings: Any,
) -> int:
    """Run a worker.

    OBJECT is a Jobs, a Worker, a handler, or a function of a list of messages. With none, it
    follows the routes of the TOML file. With no --channel, it serves every channel.
    SIGTERM or Ctrl-C finishes the work in hand, and a second one releases it.

    The options that take a value also have variables, such as BATCHSENDER_MAX_MEMORY.

    \b
    Examples:
      batchsender work app:jobs --reload
      batchsender work -c relay.toml --ordered
      batchsender work app:handle --channel orders --max-idle 0
      batchsender work shop.tasks:worker --max-messages 1000 --max-memory 512MB
    """
    if reload:
        from .reload import run_and_reload

        arguments = click.get_current_context().obj[ARGUMENTS]
        return run_and_reload([each for each in arguments if each != "--reload"], config.path)
    given = {name: value for name, value in settings.items() if value is not None}
    if once:
        given["max_messages"] = 1
    if ordered:
        given["ordered"] = True
    worker = worker_for(target, config, config.worker | given)

    with ExitStack() as stack:
        if not logging.root.handlers:  # or the user's module has set up its own logging
            stack.enter_context(logging_to_stderr(LOG_FORMAT, tracebacks=True))
            package = (target or "").partition(":")[0].partition(".")[0]
            for name in filter(None, ("batchsender", package)):
                logging.getLogger(name).setLevel(logging.getLogger(name).level or logging.INFO)
        if quiet:
            attempts = endings.logger
            stack.callback(attempts.setLevel, attempts.level)
            attempts.setLevel(max(attempts.getEffectiveLevel(), logging.WARNING))
        if metrics_port:
            stack.enter_context(_serving_metrics(worker, *metrics_port))
        _run(worker, target or str(config.path), config)
    return 0


def _run(worker: Worker, target: str, config: Config) -> None:
    place = worker.queue.sqlite_file or worker.queue
    served = worker._subscriptions.named_channels()
    channels = "every channel" if worker.serves_every_channel else ", ".join(map(repr, served))
    logger.info("%s is working on %s, and serves %s", target, place, channels)
    for route in config.routes:
        logger.info("route %r takes %s  %s", route.id, route.pattern, route.description)
    try:
        reason = asyncio.run(worker.run())
    except Unsupported as error:
        raise (
            without_a_list_of_channels(error) if worker.serves_every_channel else error
        ) from None
    totals = worker.stats()
    summary = "handled %s, set aside %d, and released %d for another try"
    logger.info(summary, counted(totals.sent), totals.failed, totals.retried)
    if config.as_json:
        say_json({"stopped": reason})


@contextmanager
def _serving_metrics(worker: Worker, host: str, port: int) -> Iterator[None]:
    from prometheus_client import start_http_server

    from ..prometheus import register, unregister

    try:
        server, _ = start_http_server(port, host)
    except OSError as error:
        raise ConfigurationError(
            f"cannot serve metrics on {host}:{port}: {error.strerror}; use another --metrics-port"
        ) from None
    register(worker)
    try:
        yield
    finally:
        unregister(worker)
        server.shutdown()
        server.server_close()
