"""What the configuration means for a Jobs, and for the routes of its file."""

from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from .._core.errors import ConfigurationError, InvalidMessage
from ..jobs import Job, Jobs
from ..jobs.routes import MessageRoute, Router
from ..jobs.runner import Runner
from ..jobs.settings import SYNC_URL
from ..queues import Queue, Worker
from .config import Config, RouteTable
from .target import load
from .terminal import complain

# With no module, the jobs of routes must not share a channel with those of some program.
ROUTED_JOBS = "routed-jobs"


def configure(jobs: Jobs, config: Config, target: str | None) -> str | None:
    """Return the name of the one of `jobs.queues` that the URL stands for, if it does."""
    own = jobs._settings.default_queue
    name = _apply(jobs, config)
    if target is not None and not jobs.is_sync:
        warn_of_another_queue(target, own, jobs.queue, config)
        jobs._settings.prepare_child = partial(_load_in_a_child, target, config)
    return name


def warn_of_another_queue(target: str, own: Queue, used: Queue, config: Config) -> None:
    """The program's other processes never see this command's options or file."""
    if used._connection.url != own._connection.url:
        difference = "URL"
        remedy = "make it with no URL, as Jobs(), and set BATCHSENDER_URL for every process"
    elif used.prefix != own.prefix:
        difference = "prefix"
        remedy = "give the prefix only as BATCHSENDER_PREFIX, and set that for every process"
    elif used._connection is not own._connection and config.options.keys() - {"max_unpacked_bytes"}:
        difference = "set of [options]"
        remedy = "give them in the program, as Jobs(open_queue(url, ...))"
    else:
        return
    complain(
        f"Warning: this command uses another {difference} than {target} does, so it may miss the "
        f"queue that your program dispatches to. To make them agree, {remedy}."
    )


def runs_jobs(worker: Worker) -> bool:
    return any(isinstance(each, Runner) for each in worker._subscriptions.handlers.values())


def _load_in_a_child(target: str, config: Config) -> None:
    """So that the jobs which a child process dispatches reach its worker's queue."""
    jobs = load(target)
    assert isinstance(jobs, Jobs)
    _apply(jobs, config)


def _apply(jobs: Jobs, config: Config) -> str | None:
    if config.programs is not None:
        jobs.programs = config.programs
    name = config.given_url if config.given_url in jobs.queues else None
    if name is not None:
        config = replace(config, given_url=None)
    if config.given_url == SYNC_URL:
        jobs.use(SYNC_URL)
    elif config.given_url or not jobs.is_sync:
        # `use` would bring back the prefix of the environment after an empty --prefix.
        settings = jobs._settings
        settings.default_queue = config.queue_instead_of(settings.default_queue)
        settings.is_sync = False
    return name


def worker_of_jobs(jobs: Jobs, config: Config, target: str | None, *, ordered: bool) -> Worker:
    """`ordered` is for the routes."""
    worker = jobs.worker(queue=configure(jobs, config, target))
    if config.routes:
        _add_routes(worker, jobs, config, ordered)
        return worker
    if ordered:
        raise ConfigurationError("jobs have no keys to keep in order; use a chain, and not ordered")
    for channel in config.channels:
        if channel not in jobs.channels:
            raise ConfigurationError(
                f"the jobs have no channel {channel!r}; use one of: {', '.join(jobs.channels)}"
            )
    worker.channels = config.channels
    return worker


def worker_of_routes(config: Config, *, ordered: bool) -> Worker:
    if not config.routes:
        raise ConfigurationError("name a MODULE:OBJECT, or give -c a file that has [[routes]]")
    if any(route.job is not None for route in config.routes):
        jobs = Jobs(config.url, channels={ROUTED_JOBS: 1})
        return worker_of_jobs(jobs, config, None, ordered=ordered)
    worker = Worker(config.open_queue())
    _add_routes(worker, None, config, ordered)
    return worker


def _add_routes(worker: Worker, jobs: Jobs | None, config: Config, ordered: bool) -> None:
    """They take each channel that is not the jobs'."""
    routes = [_route_of(table, worker.queue, jobs, config) for table in config.routes]
    worker.add_message_handler(Router(routes), ordered=ordered)
    worker.channels = config.channels
    if jobs and config.channels and jobs.channels.keys().isdisjoint(config.channels):
        worker.channels = [*config.channels, *jobs.channels]


def _route_of(table: RouteTable, own: Queue, jobs: Jobs | None, config: Config) -> MessageRoute:
    if table.job is not None and table.to is not None:
        raise ConfigurationError(f"route {table.id!r} has both to and job; keep one")
    if table.job is None and table.to is None and table.channel is None:
        raise ConfigurationError(f"route {table.id!r} leads nowhere; give it to, job or channel")
    if table.job is None and table.to in (None, config.url) and not config.channels:
        raise ConfigurationError(
            f"route {table.id!r} writes to the worker's own queue, where it would take those "
            "messages again; name the channels to read, with channel or --channel"
        )
    to = table.to if table.to is not None else jobs if jobs and table.job is not None else own
    fields = msgspec.structs.asdict(table)
    fields["to"] = to
    if table.reply_job is not None:
        fields["reply_job"] = _reply_job_of(table.id, table.reply_job, jobs)
    return MessageRoute(**fields)


def _reply_job_of(route_id: str, name: str, jobs: Jobs | None) -> Job[..., Any]:
    if jobs is None:
        raise ConfigurationError(f"route {route_id!r} has a reply_job; name its MODULE:JOBS too")
    if "{" in name:
        raise ConfigurationError(
            f"route {route_id!r}: reply_job cannot use parts, since no message may choose it; "
            "give each job a route of its own"
        )
    try:
        return jobs.find(name)
    except InvalidMessage as error:
        raise ConfigurationError(f"route {route_id!r}: reply_job: {error}") from None
