"""The handler that finds each message's route, and keeps the routes' fates apart."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from math import inf

import anyio

from ..._core.codec import DEFAULT_CODEC
from ..._core.errors import BatchSenderError, ConfigurationError, InvalidMessage
from ..._core.forks import renew_after_fork
from ..._core.handler import (
    MessageHandler,
    clear_marks,
    describe,
    mark_failed,
    marked,
    read_outcome,
)
from ..._core.message import Message, count_within
from ..._core.runtime.invoker import Opening
from ..._core.runtime.tasks import current_task
from ..._core.runtime.wrapper import HandlerWrapper
from ..job import Job
from ..registry import Jobs
from .pattern import Parts, Pattern
from .route import MessageRoute
from .targets import HOPS, Parcel, Target, ToHandler, is_http, target_at
from .to_job import ToJob

DESTINATION = "destination"
LONGEST_ADDRESS = 1000
#: After this, a call starts no further request, and the worker calls again with what is left.
SLICE_SECONDS = 1.0

CLOSE_SECONDS = 4.0
MOST_REMEMBERED = 10_000

_logger = logging.getLogger("batchsender.routes")

Sorted = dict[Message, Parcel]  # each of the worker's messages, and what it has become


class Router(MessageHandler):
    """A worker's handler that passes each message to the first of `routes` that matches.

    A pattern is matched against the message's `destination` header or, without that, its channel. A
    message that matches no route is rejected.
    """

    codec = DEFAULT_CODEC  # so that payloads pass through as the bytes that they are
    ordering = "one_per_key"
    has_several_destinations = True  # so a worker does not rest the channel for one of them

    def __init__(self, routes: Iterable[MessageRoute]) -> None:
        self.routes = tuple(routes) if isinstance(routes, Iterable) else ()
        if not self.routes or not all(isinstance(each, MessageRoute) for each in self.routes):
            raise ConfigurationError("a Router takes a list of one or more MessageRoute")
        self._ways: dict[str, tuple[MessageRoute, Pattern, Target]] = {}
        for route in self.routes:
            if not (isinstance(route.id, str) and route.id) or route.id in self._ways:
                raise ConfigurationError(f"id={route.id!r} is not valid; give each route its own")
            try:
                pattern = Pattern(route.pattern)
                self._ways[route.id] = route, pattern, _target_of(route, pattern)
            except (ConfigurationError, InvalidMessage) as error:
                raise ConfigurationError(f"route {route.id!r}: {error}") from None
        self._openings: dict[int, Opening] = {}  # By the `id` of each handler that was used.
        #: The ids of the latest messages that their targets did not answer.
        self._unanswered: dict[str, None] = {}
        self.partitions_by_key = any(
            isinstance(target, ToHandler) and target.handler.partitions_by_key
            for _, _, target in self._ways.values()
        )
        renew_after_fork(self._after_fork)

    def _after_fork(self) -> None:
        """A child must open each target for itself."""
        self._openings = {}

    async def send_batch(self, messages: list[Message], channel: str) -> list[Message]:
        clear_marks(messages)
        by_route = self._sort(messages)
        try:
            async with anyio.create_task_group() as tasks:
                for route_id, parcels in by_route.items():
                    tasks.start_soon(self._send_all, self._ways[route_id][0], parcels)
        except anyio.get_cancelled_exc_class():
            # To raise would fail the whole batch, and repeat what the other routes have sent.
            if (task := current_task.get()) is None or not (task.is_overdue or task.is_cancelled):
                raise
            for parcels in by_route.values():
                for message in parcels:
                    self._defer_unanswered(message, "before the call ended: outcome unknown")
        return marked(messages)

    async def aclose(self) -> None:
        async def close(handler: MessageHandler) -> None:
            try:
                with anyio.fail_after(CLOSE_SECONDS):
                    await HandlerWrapper(handler).aclose()
            except Exception as error:
                _logger.warning("a route's target did not close cleanly: %s", describe(error))

        openings, self._openings = self._openings, {}
        async with anyio.create_task_group() as tasks:
            for opening in openings.values():
                tasks.start_soon(close, opening.handler)

    def __repr__(self) -> str:
        return f"<Router of {len(self.routes)} route(s)>"

    # Sorting.

    def _sort(self, messages: list[Message]) -> dict[str, Sorted]:
        by_route: defaultdict[str, Sorted] = defaultdict(dict)
        # One that its target hangs on must not be first in line for ever.
        for message in sorted(messages, key=lambda m: m.id in self._unanswered):
            route = None
            try:
                route, target, parts = self._match(_address_of(message))
                parcel = target.pack(_onward(message, route), parts)
            except BatchSenderError as error:
                message.reject(f"route {route.id!r}: {error}" if route else str(error))
            except Exception as error:  # of a user's handler, or of a model that checks arguments
                message.fail(describe(error))
            else:
                by_route[route.id][message] = parcel
        return by_route

    def _match(self, address: str) -> tuple[MessageRoute, Target, Parts]:
        for route, pattern, target in self._ways.values():
            if (parts := pattern.match(address)) is not None:
                return route, target, parts
        raise InvalidMessage(f"no route matches {address[:200]!r}; add one, and retry")

    # Sending.

    async def _send_all(self, route: MessageRoute, parcels: Sorted) -> None:
        """One request at a time. Each message leaves `parcels` once its fate is known."""
        ends_at = anyio.current_time() + SLICE_SECONDS
        for batch in _in_batches(parcels):
            if anyio.current_time() < ends_at:
                await self._send(route, {message: parcels[message] for message in batch})
            else:
                for message in batch:
                    message.postpone()
            for message in batch:
                del parcels[message]

    async def _send(self, route: MessageRoute, parcels: Sorted) -> None:
        handler, address, _ = next(iter(parcels.values()))
        opening = self._openings.setdefault(id(handler), Opening(handler))
        batch = [parcel.message for parcel in parcels.values()]
        try:
            with anyio.move_on_after(route.timeout) as limit:
                await opening.ensure()
                read_outcome(batch, await HandlerWrapper(handler).send_batch(batch, address), None)
        except Exception as error:
            mark_failed(batch, error)
        for message, (_, _, copy) in parcels.items():
            if copy.verdict == "postponed":
                message.mark_like(copy)
            elif copy.verdict:
                message.mark_like(copy, f"{copy.last_error} (route {route.id!r})")
            elif limit.cancelled_caught:
                self._defer_unanswered(message, f"within {route.timeout:g} s (route {route.id!r})")

    def _defer_unanswered(self, message: Message, when: str) -> None:
        message.defer(f"its target gave no answer {when}")
        self._unanswered[message.id] = None
        if len(self._unanswered) > MOST_REMEMBERED:
            del self._unanswered[next(iter(self._unanswered))]


def _target_of(route: MessageRoute, pattern: Pattern) -> Target:
    to = route.to
    if type(route.timeout) not in (int, float) or not 0 < route.timeout < inf:
        raise ConfigurationError(f"timeout={route.timeout!r} is not valid; use seconds")
    if isinstance(to, Jobs) != (route.job is not None):
        raise ConfigurationError("job names one of the Jobs in `to`; give both, or neither")
    if route.reply_job is not None:
        if not is_http(to):
            raise ConfigurationError("only an HTTP URL gives replies; leave reply_job out")
        from .with_reply import ToHttpWithReply  # which needs the http extra

        return ToHttpWithReply(to, route, pattern)
    if route.reply_statuses:
        raise ConfigurationError("reply_statuses are for a reply_job; give one, or leave them out")
    if isinstance(to, str):
        return target_at(to, route, pattern)
    if route.options:
        raise ConfigurationError("options are for a target that is given as a URL; leave them out")
    return (
        ToJob(to, route, pattern) if isinstance(to, Job | Jobs) else ToHandler(to, route, pattern)
    )


def _address_of(message: Message) -> str:
    address = (message.headers or {}).get(DESTINATION, message.channel)
    if isinstance(address, bytes):  # as some AMQP clients write text
        with suppress(UnicodeDecodeError):
            address = address.decode()
    if not (isinstance(address, str) and len(address) <= LONGEST_ADDRESS and address.isprintable()):
        raise InvalidMessage(
            f"its {DESTINATION} is not printable text of up to {LONGEST_ADDRESS:,} characters"
        )
    return address


def _onward(message: Message, route: MessageRoute) -> Message:
    """A copy for the target. The destination has been reached, and would only lead back here."""
    headers = {
        name: value
        for name, value in (message.headers or {}).items()
        if name == HOPS or not (name == DESTINATION or route.drop_headers)
    }
    onward = message.copy()
    onward.headers = headers or None
    return onward


def _in_batches(parcels: Sorted) -> list[list[Message]]:
    """Within each handler's limits. Those that travel alone keep their order across addresses."""
    groups: defaultdict[object, list[Message]] = defaultdict(list)
    for message, (handler, address, _) in parcels.items():
        groups[message if handler.max_batch_messages == 1 else (id(handler), address)].append(
            message
        )
    batches = []
    for group in groups.values():
        handler = parcels[group[0]].handler
        while group:
            first = [parcels[each].message for each in group[: handler.max_batch_messages]]
            count = count_within(first, handler.max_batch_bytes)
            batches.append(group[:count])
            del group[:count]
    return batches
