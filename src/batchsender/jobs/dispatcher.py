"""Turns steps into messages, and stores them through a sender for each queue."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import anyio
import anyio.to_thread
import msgspec

from .._core.blocking.loop_thread import LoopThread
from .._core.blocking.sender import BlockingSender
from .._core.errors import InvalidMessage
from .._core.message import Message, new_id
from .._core.sender import Headers
from .._core.settings import RetryPolicy, SenderSettings
from ..queues import Queue
from .context import running
from .options import headers_of
from .wire import VERSION, Failure, Place, Stage, Step, Ticket

if TYPE_CHECKING:
    from .registry import Jobs

LARGEST_GROUP = 1000  # each member carries the rest of its chain


class Outlet(BlockingSender):
    """A sender to one queue. It has a thread, so any loop or thread can dispatch in one write."""

    def __init__(self, queue: Queue, settings: SenderSettings) -> None:
        super().__init__(settings, name="jobs")
        self.add_message_handler(queue)

    def wrap(self, ticket: Ticket, job_id: str, channel: str, headers: Headers) -> Message:
        message = self._sender._binding_for(channel).wrap(ticket, channel, None, headers)
        message._id = job_id
        return message

    async def store(self, message: Message) -> None:
        if self._is_unused:
            await anyio.to_thread.run_sync(self._start_on_first_use)
        route = self._sender._binding_for(message.channel)
        await self._sender._send(route, message, self.settings.handler_timeout)

    def block_on(self, work: Callable[[], Awaitable[str]]) -> str:
        return self._wait_for("dispatch_blocking()", work)


class Outgoing(NamedTuple):
    id: str
    messages: list[tuple[Outlet, Message]]


class Dispatcher:
    def __init__(self, jobs: Jobs, timeout: float) -> None:
        self._jobs = jobs
        retry = RetryPolicy(max_age=timeout, max_delay=1)
        self._settings = SenderSettings(retry=retry, handler_timeout=timeout)
        self._senders: dict[Queue, Outlet] = {}

    def begin(
        self, stages: list[Stage], on_failure: Step | None, transaction_id: str | None
    ) -> Outgoing:
        """Raises now for whatever would stop a later step from being stored."""
        first, *rest = stages
        for step in steps_of(first):
            if step.takes is not None:
                raise InvalidMessage(f"job {step.job!r}: argument {step.takes!r} is missing")
        if not isinstance(transaction_id, str | None):
            raise InvalidMessage("transaction_id must be a str")
        job_id, parent = new_id(), running.get()
        transaction_id = transaction_id or (parent.transaction_id if parent else job_id)
        if not rest and on_failure is None and isinstance(first, Step):
            return Outgoing(job_id, [self._message(first, job_id, transaction_id)])
        for stage in stages[:-1]:
            if isinstance(stage, list):
                self._jobs._queue_named(None)._check_groups()
        for stage in [*rest, *([on_failure] if on_failure else [])]:
            self.stage(stage, Place(job_id, 1), transaction_id)
        return self.stage(first, Place(job_id, 1, rest, on_failure), transaction_id)

    def stage(self, stage: Stage, place: Place, transaction_id: str) -> Outgoing:
        """Ids follow from the chain's, so a step that is stored twice has the same one."""
        step_id = place.id if place.step == 1 else f"{place.id}-{place.step}"
        if isinstance(stage, Step):
            return Outgoing(place.id, [self._message(stage, step_id, transaction_id, place)])
        if len(stage) > LARGEST_GROUP:
            raise InvalidMessage(f"a group has at most {LARGEST_GROUP} jobs; give each more to do")
        messages = []
        for number, step in enumerate(stage):
            own = msgspec.structs.replace(place, member=(number, len(stage)))
            messages.append(self._message(step, f"{step_id}.{number}", transaction_id, own))
        return Outgoing(place.id, messages)

    def failure(self, step: Step, failure: Failure, transaction_id: str) -> Outgoing:
        job_id = f"{failure.id}-failure"
        return Outgoing(job_id, [self._message(step, job_id, transaction_id, None, failure)])

    def _message(
        self,
        step: Step,
        job_id: str,
        transaction_id: str,
        place: Place | None = None,
        failure: Failure | None = None,
    ) -> tuple[Outlet, Message]:
        options = step.options
        if options.queue is not None:  # a stored chain must not reach just any channel there
            self._jobs._checked(options)
        ticket = Ticket(
            VERSION,
            step.job,
            step.args,
            transaction_id,
            options.tries,
            options.timeout,
            place,
            failure,
        )
        sender = self._sender_for(self._jobs._queue_named(options.queue))
        channel = options.channel or self._jobs.default_channel
        return sender, sender.wrap(ticket, job_id, channel, headers_of(options) or None)

    def _sender_for(self, queue: Queue) -> Outlet:
        if queue not in self._senders:
            self._senders.setdefault(queue, Outlet(queue, self._settings))
        return self._senders[queue]

    async def send(self, outgoing: Outgoing) -> str:
        if self._jobs.is_sync:
            await self._jobs._runner.run_now(outgoing)
        elif len(outgoing.messages) == 1:
            [(sender, message)] = outgoing.messages
            await sender.store(message)
        else:
            try:
                async with anyio.create_task_group() as tasks:
                    for sender, message in outgoing.messages:
                        tasks.start_soon(sender.store, message)
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return outgoing.id

    def send_blocking(self, outgoing: Outgoing) -> str:
        send = partial(self.send, outgoing)
        if self._jobs.is_sync:  # on a loop of its own, since the job may block to dispatch another
            return (
                LoopThread("batchsender-job", lambda: False).submit(send, copy_context()).result()
            )
        sender, _ = outgoing.messages[0]
        return sender.block_on(send)

    def close(self) -> None:
        while self._senders:
            self._senders.popitem()[1].close()


def steps_of(stage: Stage) -> list[Step]:
    return stage if isinstance(stage, list) else [stage]
