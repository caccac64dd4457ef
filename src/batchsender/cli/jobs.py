"""What the configuration means for a Jobs, and for the routes of its file."""

from dataclasses import replace

import msgspec

from .._core.errors import ConfigurationError
from ..jobs import Jobs
from ..jobs.routes import MessageRoute, Router
from ..jobs.settings import SYNC_URL
from ..queues import Queue, Worker
from .config import Config, RouteTable

# With no module, the jobs of routes must not share a channel with those of some program.
ROUTED_JOBS = "routed-jobs"


def configure(jobs: Jobs, config: Config) -> str | None:
    """Return the name of the one of `jobs.queues` that the URL stands for, if it does."""
    if config.programs is not None:
        jobs.programs = config.programs
    name = config.given_url if config.given_url in jobs.queues else None
    if name is not None:
        config = replace(config, given_url=None)
    if config.given_url == SYNC_URL:
        jobs.use(SYNC_URL)
    elif config.given_url or not jobs.is_sync:
        jobs.use(config.queue_instead_of(jobs._settings.default_queue))
    return name


def worker_of_jobs(jobs: Jobs, config: Config, *, ordered: bool) -> Worker:
    """`ordered` is for the routes."""
    worker = jobs.worker(queue=configure(jobs, config))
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
        return worker_of_jobs(Jobs(config.url, channels={ROUTED_JOBS: 1}), config, ordered=ordered)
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
    return MessageRoute(**fields)
