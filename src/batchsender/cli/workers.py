"""From MODULE:OBJECT and the configuration to the worker that they describe."""

from dataclasses import replace
from typing import Any

from .._core.errors import ConfigurationError
from ..jobs import Jobs
from ..queues import Worker
from .config import Config
from .jobs import runs_jobs, warn_of_another_queue, worker_of_jobs, worker_of_routes
from .kinds import as_handler
from .target import load


def worker_for(target: str | None, config: Config, settings: dict[str, Any]) -> Worker:
    found = None if target is None else load(target)
    if target is None:
        worker = worker_of_routes(config, ordered=settings.pop("ordered", False))
    elif isinstance(found, Jobs):
        worker = worker_of_jobs(found, config, target, ordered=settings.pop("ordered", False))
        settings.pop("handler_timeout", None)  # each job has its own
    elif config.routes:
        raise ConfigurationError(
            f"{target} would not follow the routes of {config.path}; name a Jobs, or no MODULE"
        )
    elif isinstance(found, Worker):
        worker = found
        own, worker.queue = worker.queue, config.queue_instead_of(worker.queue)
        if runs_jobs(worker):
            warn_of_another_queue(target, own, worker.queue, config)
        worker.channels = config.channels or worker.channels
    else:
        worker = Worker(config.open_queue(), channels=config.channels)
        worker.add_message_handler(as_handler(found, target))
    worker.settings = replace(worker.settings, **settings)
    if worker.settings.ordered:
        worker.queue.check_order()
    for channel, weight in config.weights.items():
        worker.set_channel_weight(channel, weight)
    return worker
