"""The handler that runs jobs, and carries their chains on."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio
import msgspec

from .._core.codec import DEFAULT_CODEC, decompress
from .._core.errors import (
    BatchSenderError,
    BufferFull,
    ConfigurationError,
    DeliveryFailed,
    InvalidMessage,
    SenderClosed,
)
from .._core.handler import MessageHandler, describe
from .._core.message import Message, as_last_error
from ..queues import Envelope, QueueError
from ..queues.delivery import NAMES
from ..queues.worker.poller import Advisor
from .arguments import to_json
from .attempt import attempt
from .context import JobRejected, RunningJob
from .dispatcher import Outgoing, steps_of
from .wire import Failure, Place, Stage, Step, Ticket, read_ticket

if TYPE_CHECKING:
    from .registry import Jobs

#: How long a step that has run waits for the next to be stored, before it uses a try.
STORING_SECONDS = 60.0
STORING_PAUSE = 0.5

_MAY_PASS = (DeliveryFailed, QueueError, BufferFull, SenderClosed)
_ENDED = object()


class Runner(MessageHandler, Advisor):
    max_batch_messages = 1
    codec = DEFAULT_CODEC  # so that arguments go straight from bytes to their types

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs

    async def send_batch(self, messages: list[Message], channel: str) -> list[Message]:
        [message] = messages
        try:
            ticket = read_ticket(message.payload)
            job, run = self._prepare(ticket, message)
        except (InvalidMessage, ConfigurationError) as error:
            return [message.reject(str(error))]
        try:
            await run()
        except JobRejected as error:
            return [message.reject(str(error))]
        except Exception as error:
            message.fail(describe(error))  # whatever its type, it uses a try
            raise
        if ticket.chain is not None:
            try:
                await self._insist_on_going_on(ticket, ticket.chain, job)
            except _MAY_PASS as error:
                return [message.fail(f"it ran, but its chain could not go on: {error}")]
            except BatchSenderError as error:
                return [message.reject(f"it ran, but its chain cannot go on: {error}")]
        return []

    async def run_now(self, first: Outgoing) -> None:
        """For sync://, where there is one try and errors reach the caller."""
        waiting: deque[Message] = deque()

        async def line_up(outgoing: Outgoing) -> None:
            waiting.extend(message for _, message in outgoing.messages)

        await line_up(first)
        while waiting:
            message = waiting.popleft()
            if message.headers:
                message.headers = {n: v for n, v in message.headers.items() if n not in NAMES}
            ticket = read_ticket(message.payload)
            try:
                job, run = self._prepare(ticket, message)
                await run()
                if ticket.chain is not None:
                    await self._go_on(ticket, ticket.chain, job, line_up)
            except Exception as error:
                await self._tell_of_failure(ticket, message.id, describe(error))
                raise

    def _prepare(self, ticket: Ticket, message: Message) -> tuple[RunningJob, Any]:
        jobs = self._jobs
        if (known := jobs._registered.get(ticket.job)) is None:
            raise InvalidMessage(
                f"no job is named {ticket.job[:100]!r}; register it in the worker, and retry"
            )
        args, kwargs = known._arguments.decode(ticket.args)
        job = RunningJob(
            message.id,
            known.name,
            message.channel,
            message.retry_count + 1,
            message.headers or {},
            ticket.transaction_id,
            ticket.failure,
        )
        timeout = ticket.timeout or known._options.timeout or jobs.timeout
        call = partial(known._run, *args, **kwargs)
        before, after = jobs._before + known.before, known.after + jobs._after
        return job, partial(attempt, job, call, timeout, before, after)

    # Chains. A step is acknowledged only after the next is stored, so a crash loses none.

    async def _insist_on_going_on(self, ticket: Ticket, place: Place, job: RunningJob) -> None:
        """To give the step back would run it again."""
        deadline = anyio.current_time() + STORING_SECONDS
        while True:
            try:
                return await self._go_on(ticket, place, job, self._jobs._dispatcher.send)
            except _MAY_PASS:
                if anyio.current_time() >= deadline:
                    raise
            await anyio.sleep(STORING_PAUSE)

    async def _go_on(
        self,
        ticket: Ticket,
        place: Place,
        job: RunningJob,
        send: Callable[[Outgoing], Awaitable[object]],
    ) -> None:
        if (job.ends_its_chain and place.member is None) or not place.rest:
            return
        following, *rest = place.rest
        result, store = job.result, self._jobs._queue_named(None)
        group = f"{place.id}-{place.step}"
        if place.member is not None:
            mine = b"" if job.ends_its_chain else self._members_result(result, following)
            results = await store._join(group, *place.member, mine)
            if results is None:
                return
            result = msgspec.Raw(b"[%b]" % b",".join(results)) if all(results) else _ENDED
        if result is not _ENDED:
            onward = Place(place.id, place.step + 1, rest, place.on_failure)
            stage = self._given(following, result)
            await send(self._jobs._dispatcher.stage(stage, onward, ticket.transaction_id))
        if place.member is not None:
            with suppress(QueueError):  # a few stale rows are better than a second run
                await store._forget(group)

    def _members_result(self, result: Any, following: Stage) -> bytes:
        open_ones = {(step.job, step.takes) for step in steps_of(following) if step.takes}
        for name, parameter in open_ones:
            if known := self._jobs._registered.get(name):
                known._arguments.check_item(parameter, result)
        return bytes(to_json(result if open_ones else None, "its result"))

    def _given(self, stage: Stage, value: Any) -> Any:
        """The stage, with `value` for each argument that was left open."""
        if isinstance(stage, list):
            return [self._given(step, value) for step in stage]
        if stage.takes is None:
            return stage
        known = self._jobs._registered.get(stage.job)
        if known is None or isinstance(value, msgspec.Raw):
            data = to_json(value, "its result")
        else:
            data = known._arguments.encode(stage.takes, value)
        return Step(stage.job, {**stage.args, stage.takes: data}, None, stage.options)

    async def _tell_of_failure(self, ticket: Ticket, job_id: str, error: str) -> None:
        if ticket.chain is not None and (step := ticket.chain.on_failure):
            failure = Failure(ticket.chain.step, ticket.job, job_id, error)
            dispatcher, data = self._jobs._dispatcher, to_json(failure, "the failure")
            step = self._given(step, data)
            await dispatcher.send(dispatcher.failure(step, failure, ticket.transaction_id))

    # What the worker asks.

    def tries_of(self, envelope: Envelope) -> int | None:
        ticket = self._ticket_in(envelope)
        known = self._jobs._registered.get(ticket.job) if ticket else None
        return (ticket and ticket.tries) or (known._options.tries if known else None)

    async def before_set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        errors = {}
        for envelope in envelopes:
            ticket, error = self._ticket_in(envelope), str(envelope.last_error)
            if ticket is not None and (place := ticket.chain):
                where = f"step {place.step} of {place.step + len(place.rest)}, {ticket.job}"
                try:
                    await self._tell_of_failure(ticket, envelope.id, error)
                except _MAY_PASS as trouble:
                    raise QueueError(f"a chain's failure job was not stored: {trouble}") from None
                except BatchSenderError as trouble:
                    error = f"{error}; its failure job cannot be dispatched: {trouble}"
                errors[envelope] = as_last_error(f"{where}: {error}")
        for envelope, error in errors.items():
            envelope.last_error = error

    def _ticket_in(self, envelope: Envelope) -> Ticket | None:
        try:
            body, limit = envelope.body, self._jobs._queue_named(None).max_unpacked_bytes
            encoding = envelope.format.content_encoding
            return read_ticket(decompress(body, encoding, limit) if encoding else body)
        except Exception:  # the worker sets it aside, with the reason
            return None
