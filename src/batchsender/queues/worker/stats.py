"""A snapshot of a worker's figures, which any thread may take."""

from collections import defaultdict
from types import MappingProxyType

from ..._core.stats import Backlog, BacklogSeries, ChannelStats, JobStats, Load, Tally, WorkerStats
from .advice import Advisor, innermost
from .poller import ChannelPoller
from .session import WorkerSession
from .subscriptions import Subscriptions


def stats_of(
    session: WorkerSession | None, subscriptions: Subscriptions, concurrency: int
) -> WorkerStats:
    subscriptions.interest.is_shown = True
    pollers = list(session.pollers.values()) if session else []
    backlog = session.backlog.known() if session else {}
    loads = defaultdict[object, Load](Load)
    backlogs = defaultdict[str, list[Backlog | None]](list)
    for poller in pollers:
        loads[poller.series].add(_load_of(poller, concurrency))
        backlogs[poller.series.label].append(backlog.get(poller.name))
    for task in list(session.tasks) if session else ():
        for owner in (task.poller, task.poller.series, None):
            loads[owner].add(task.load())
    channels = {each.name: ChannelStats(*each.tally.figures(loads[each])) for each in pollers}
    series, total = {}, Tally()
    for label, each in list(subscriptions.labels.series.items()):
        series[label] = each.freeze(loads[each])
        total.add(each.tally)
    return WorkerStats(
        *total.figures(loads[None]),
        MappingProxyType(channels),
        MappingProxyType(series),
        MappingProxyType(backlog),
        MappingProxyType({label: BacklogSeries.of(each) for label, each in backlogs.items()}),
        MappingProxyType(_jobs_of(subscriptions, pollers)),
    )


def _jobs_of(subscriptions: Subscriptions, pollers: list[ChannelPoller]) -> dict[str, JobStats]:
    """A worker has at most one runner of jobs, however many channels that serves."""
    for handler in map(innermost, list(subscriptions.handlers.values())):
        if isinstance(handler, Advisor):
            paused = [kind for each in pollers for kind in list(each.open_breakers) if kind]
            return handler.counts.freeze(paused)
    return {}


def _load_of(poller: ChannelPoller, concurrency: int) -> Load:
    destination = poller.destination
    return Load(
        open_circuits=int(poller.is_paused),
        has_open_error=destination.open_error is not None,
        concurrency_limit=min(concurrency, destination.slots.cap),
        batch_size_limit=min(poller.most, destination.batch_size.messages),
    )
