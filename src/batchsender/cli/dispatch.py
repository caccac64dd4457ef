"""`dispatch`: queue one job."""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import closing, redirect_stdout, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from .._core.errors import ConfigurationError, DeliveryFailed, DestinationError
from ..jobs import Jobs
from ..jobs.texts import bind_loosely
from .commands import Seconds, command
from .config import Config
from .exits import Exit
from .jobs import configure
from .target import load, show_traceback
from .terminal import complain, say, say_json

_LIBRARY = (str(Path(__file__).parents[1]), str(Path(asyncio.__file__).parent))


def _moment(text: str) -> datetime:
    with suppress(ValueError):
        if (moment := datetime.fromisoformat(text)).tzinfo is not None:
            return moment
    raise click.BadParameter("write a time with its zone, as in 2030-01-02T09:00+01:00.")


class _When(Seconds):
    name = "seconds|time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if ":" not in value:
            return super().convert(value, param, ctx)
        return _moment(value)


@command
@click.argument("target", metavar="MODULE:JOBS")
@click.argument("name")
@click.argument("arguments", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--queue", metavar="NAME", help="One of the queues that the Jobs names.")
@click.option("--delay", type=_When(min=0), help="Do not run it before then.")
@click.option("--at", type=_moment, metavar="TIME", help="The same, for a time only.")
@click.option("--unique", metavar="KEY", help="If one with this key waits or runs, give its id.")
@click.option("--priority", type=int, metavar="N", help="From -100 to 100; higher goes first.")
@click.option("--ttl", type=_When(min=0), help="Set it aside unless it has begun by then.")
@click.option("--timeout", type=Seconds(min=0, min_open=True), help="For each attempt.")
@click.option("--tries", type=click.IntRange(1), metavar="N", help="Before it is set aside.")
@click.option("--header", "headers", multiple=True, metavar="KEY=TEXT", help="May be repeated.")
@click.option("--transaction-id", metavar="ID", help="By default, the job's own id.")
def dispatch(
    config: Config,
    target: str,
    name: str,
    arguments: Sequence[str],
    headers: Sequence[str],
    transaction_id: str | None,
    **options: Any,
) -> Exit:
    """Queue a job, by its short or full name.

    Each VALUE becomes its parameter's type: text stays text for a str, and the rest is JSON.
    With sync://, the job runs here, and the exit code is 1 if it fails.

    \b
    Examples:
      batchsender dispatch app:jobs mail to=ann@example.com order='{"total": 12}'
      batchsender dispatch app:jobs shop.reports.build day=2030-01-02 --channel slow --delay 60
      batchsender dispatch app:jobs remind user=7 --at 2030-01-02T09:00Z --unique 7
      batchsender dispatch app:jobs echo text=hello --url sync://
    """
    # Not the variable's or the file's, which say what workers read.
    channels = click.get_current_context().obj.get("channels", [None])
    if len(channels) > 1:
        raise click.UsageError("A job goes to one channel; pass --channel once.")
    given = _pairs(arguments, "argument")
    options |= {"channel": channels[0], "headers": _pairs(headers, "--header") or None}
    if not isinstance(jobs := load(target), Jobs):
        raise ConfigurationError(f"{target} is a {type(jobs).__name__}; name a Jobs")
    named = configure(jobs, config, target)
    options["queue"] = options["queue"] or named
    job = jobs.find(name)
    chosen: Any = {option: value for option, value in options.items() if value is not None}
    bound = bind_loosely(job, given).options(**chosen)
    queue = jobs._settings.queue_named(bound._step.options.queue)
    if not jobs.is_sync and queue._connection.scheme == "memory":
        complain("A memory queue ends with this command, so this only checks the arguments.")
    try:
        with closing(jobs), redirect_stdout(sys.stderr if config.as_json else sys.stdout):
            job_id = asyncio.run(bound.dispatch(transaction_id=transaction_id))
    except Exception as error:
        if jobs.is_sync:
            complain(f"Error: job {job.name} failed: {show_traceback(error, _LIBRARY)}")
            return Exit.INCOMPLETE
        if isinstance(error, DeliveryFailed):
            raise DestinationError(str(error)) from None
        raise
    if config.as_json:
        say_json({"id": job_id, "job": job.name, "state": "done" if jobs.is_sync else "pending"})
    elif bound._step.options.unique and not jobs.is_sync:
        say(f"{job.name} waits or runs as {job_id}.")
    else:
        say(f"{'Ran' if jobs.is_sync else 'Dispatched'} {job.name} as {job_id}.")
    return Exit.DONE


def _pairs(texts: Sequence[str], what: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for number, text in enumerate(texts, 1):
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise click.UsageError(f"Write {what} {number} as KEY=VALUE.")
        if key in pairs:
            raise click.UsageError(f"The {what} {key!r} is given twice; keep one.")
        pairs[key] = value
    return pairs
