"""A route to a job dispatches it, so the job's options hold as for any other dispatch."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from ..._core.codec import BINARY, DEFAULT_CODEC, kind_of
from ..._core.errors import ConfigurationError, InvalidMessage
from ..._core.handler import MessageHandler
from ..._core.message import Message
from .. import builtin
from ..arguments import to_json
from ..dispatcher import Dispatch, Dispatcher
from ..job import Job
from ..registry import Jobs
from ..texts import BYTES, Loose, as_json, bind_loosely, takes
from .pattern import Parts, Pattern, Template
from .route import MessageRoute
from .targets import HOPS, Parcel, next_hop

PAYLOAD = "payload"

_read_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class ToJob:
    """The target that turns a message into a job. The payload and the parts are its arguments."""

    def __init__(self, to: Job[..., Any] | Jobs, route: MessageRoute, pattern: Pattern) -> None:
        if route.channel is not None:
            raise ConfigurationError("a job has its own channel; set it where it is registered")
        self._dispatcher = to._dispatcher
        self._at_once = _AtOnce(self._dispatcher)
        self._job_for = _job_finder(to, route, pattern)

    def pack(self, message: Message, parts: Parts) -> Parcel:
        job = self._job_for(parts)
        step = bind_loosely(job, _arguments(job, message, parts))._step
        if step.options.unique is not None:
            raise InvalidMessage(
                f"job {job.name!r} is unique, so messages could be dropped; route to another job"
            )
        headers = {**(step.options.headers or {}), **(message.headers or {})}
        headers[HOPS] = next_hop(headers.get(HOPS))
        options = msgspec.structs.replace(step.options, headers=headers)
        step = msgspec.structs.replace(step, options=options)
        _, job_message = self._dispatcher.prepare_step(step, message.id, message.id)
        settings = self._dispatcher.settings
        handler = self._at_once if settings.is_sync else settings.queue_named(options.queue)
        return Parcel(handler, job_message.channel, job_message)


def _job_finder(
    to: Job[..., Any] | Jobs, route: MessageRoute, pattern: Pattern
) -> Callable[[Parts], Job[..., Any]]:
    """A name with no parts is looked up now, so that a wrong one fails when the route is made."""
    if isinstance(to, Job):
        return lambda parts: to
    name = Template(route.job or "", "the job's name", pattern)
    if name.names:
        return lambda parts: _chosen_by_a_message(to, name.fill(parts))
    job = to.find(name.fill({}))
    return lambda parts: job


def _chosen_by_a_message(jobs: Jobs, name: str) -> Job[..., Any]:
    job = jobs.find(name)
    if job.name.startswith(builtin.PREFIX):
        raise InvalidMessage("it cannot choose a built-in job; give that a route of its own")
    return job


def _arguments(job: Job[..., Any], message: Message, parts: Parts) -> dict[str, Loose]:
    given: dict[str, Loose] = {}
    if takes(job, PAYLOAD):
        given[PAYLOAD] = _whole(message, job._arguments.types[PAYLOAD])
    elif message.payload:
        try:
            given |= _read_fields(message.payload)
        except (ValueError, RecursionError):
            raise InvalidMessage(
                f"its payload is no JSON object of arguments; to take it whole, give job "
                f"{job.name!r} a parameter named {PAYLOAD!r}"
            ) from None
    for name, text in parts.items():
        if takes(job, name):
            if name in given and _value(job, name, given[name]) != _value(job, name, text):
                raise InvalidMessage(f"its payload and its address disagree on {name!r}")
            given[name] = text
    return given


def _whole(message: Message, annotation: Any) -> Loose:
    kind = kind_of((message.format or BINARY).content_type)
    if kind == "json" and annotation not in BYTES:
        return msgspec.Raw(message.payload)
    if kind == "text" and annotation is Any:
        # Text stays text, as it would for a handler, even if it looks like JSON.
        with suppress(UnicodeDecodeError):
            return to_json(message.payload.decode(), "its payload")
    return bytes(message.payload)


def _value(job: Job[..., Any], name: str, value: Loose) -> Any:
    return job._arguments.decode_one(name, as_json(job, name, value))


class _AtOnce(MessageHandler):
    """Stands in for the queue that sync:// does not have."""

    max_batch_messages = 1
    codec = DEFAULT_CODEC

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    async def send_batch(self, messages: list[Message], channel: str) -> list[Message]:
        [message] = messages
        sender = self._dispatcher.sender_for(self._dispatcher.settings.default_queue)
        await self._dispatcher.send(Dispatch(message.id, [(sender, message)]))
        return []
