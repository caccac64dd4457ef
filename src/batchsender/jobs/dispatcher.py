"""Turns steps into messages, and stores them through a sender for each queue."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, Protocol

import anyio
import anyio.to_thread

from .._core.binding import HandlerBinding
from .._core.blocking.sender import BlockingSender, blocking_lifecycle_of
from .._core.errors import ConfigurationError, InvalidMessage
from .._core.handler import MessageHandler
from .._core.message import Message, new_id
from .._core.runtime import accepting
from .._core.sender import Headers, lifecycle_of
from .._core.settings import RetryPolicy, SenderSettings
from ..queues import Queue
from ..queues.outbox import run_without_a_loop
from .context import running
from .groups import positions_of_members, without_empty_groups
from .options import headers_of
from .settings import JobSettings
from .unique import KeysInThisProcess, UniqueWriter, key_for
from .wire import VERSION, ChainPosition, Failure, Stage, Step, StoredJob, steps_of


class JobSender:
    """Owns the blocking sender for one queue. Any thread or event loop may use it.

    That sender has a thread of its own, so jobs from all of them can share one write.
    """

    def __init__(self, queue: Queue, settings: SenderSettings, handler: MessageHandler) -> None:
        self.queue = queue
        self._sender = BlockingSender(settings, name="jobs")
        self._sender.add_message_handler(handler)
        self._lifecycle = blocking_lifecycle_of(self._sender)
        self._timeout = settings.handler_timeout

    def wrap(
        self, job: StoredJob, job_id: str, channel: str, key: str | None, headers: Headers
    ) -> Message:
        """Encode and check the job, without storing it."""
        message = self._binding_for(channel).wrap(job, channel, key, headers)
        message._id = job_id
        return message

    async def store(self, message: Message) -> str:
        """Return the stored job's id. This waits on the caller's event loop, not the sender's."""
        if self._lifecycle.is_unused:
            await anyio.to_thread.run_sync(self._lifecycle.start_on_first_use)
        binding = self._binding_for(message.channel)
        # The public `send` takes a payload, so it cannot send a message with an id of our choice.
        await accepting.send(lifecycle_of(self._lifecycle.sender), binding, message, self._timeout)
        return message.id

    def block_on(self, work: Callable[[], Awaitable[str]]) -> str:
        return self._lifecycle.run("dispatch_blocking()", work)

    def close(self) -> None:
        self._sender.close()

    def _binding_for(self, channel: str) -> HandlerBinding:
        return lifecycle_of(self._lifecycle.sender).state.registry.binding_for(channel)


class UniqueJobSender(JobSender):
    """The same for a queue's unique jobs, so that other jobs never wait for a key's lock."""

    def __init__(self, queue: Queue, settings: SenderSettings) -> None:
        self._writer = UniqueWriter(queue)
        super().__init__(queue, settings, self._writer)

    async def store(self, message: Message) -> str:
        with self._writer.answer_for(message) as holders:
            await super().store(message)
        return holders[-1]


class Dispatch(NamedTuple):
    """The messages of one job or one group, each with its sender. They are not stored yet."""

    #: What `dispatch()` returns, unless another job holds its unique key.
    id: str
    messages: list[tuple[JobSender, Message]]


class RunsAtOnce(Protocol):
    async def run(self, first: Dispatch) -> None: ...

    def run_blocking(self, first: Dispatch) -> None: ...


class Dispatcher:
    """Owns a sender for each queue. Any thread may use it.

    A dispatch has two steps: a `prepare` method encodes and checks it, and `send` stores it. With
    sync://, `send` passes it to `at_once` instead.
    """

    at_once: RunsAtOnce  # It needs the dispatcher, so the Jobs sets it afterward.

    def __init__(self, settings: JobSettings, timeout: float) -> None:
        self.settings = settings
        retry = RetryPolicy(max_age=timeout, max_delay=1)
        self._sender_settings = SenderSettings(retry=retry, handler_timeout=timeout)
        #: By the queue, and whether it is for unique jobs.
        self._senders: dict[tuple[Queue, bool], JobSender] = {}
        self._running_keys = KeysInThisProcess()

    # Preparing.

    def prepare(
        self, stages: list[Stage], on_failure: Step | None, transaction_id: str | None
    ) -> Dispatch:
        """Prepare the first stage. Raise now for whatever would stop a later one being stored."""
        if len(stages) > 1 or on_failure is not None:
            _refuse_unique_steps([*stages, *([on_failure] if on_failure else [])])
        if not (stages := without_empty_groups(stages)):
            return Dispatch(new_id(), [])
        first, *rest = stages
        for step in steps_of(first):
            if step.takes is not None:
                raise InvalidMessage(f"job {step.job!r}: argument {step.takes!r} is missing")
        if not isinstance(transaction_id, str | None):
            raise InvalidMessage("transaction_id must be a str")
        job_id = new_id()
        parent = running.get()
        transaction_id = transaction_id or (parent.transaction_id if parent else job_id)
        if not rest and on_failure is None and isinstance(first, Step):
            return Dispatch(job_id, [self.prepare_step(first, job_id, transaction_id)])
        for stage in stages[:-1]:
            if isinstance(stage, list):
                self.settings.default_queue._check_groups()
        for stage in [*rest, *([on_failure] if on_failure else [])]:
            self.prepare_stage(stage, ChainPosition(job_id, 1), transaction_id)  # Only to check it.
        return self.prepare_stage(first, ChainPosition(job_id, 1, rest, on_failure), transaction_id)

    def prepare_stage(self, stage: Stage, position: ChainPosition, transaction_id: str) -> Dispatch:
        """Ids follow from the chain's, so a step that is stored twice has the same one."""
        step_id = position.id if position.step == 1 else f"{position.id}-{position.step}"
        if isinstance(stage, Step):
            message = self.prepare_step(stage, step_id, transaction_id, position)
            return Dispatch(position.id, [message])
        messages = [
            self.prepare_step(stage[number], f"{step_id}.{number}", transaction_id, own)
            for number, own in enumerate(positions_of_members(position, len(stage)))
        ]
        return Dispatch(position.id, messages)

    def prepare_failure_job(self, step: Step, failure: Failure, transaction_id: str) -> Dispatch:
        job_id = f"{failure.id}-failure"
        return Dispatch(job_id, [self.prepare_step(step, job_id, transaction_id, None, failure)])

    def prepare_step(
        self,
        step: Step,
        job_id: str,
        transaction_id: str,
        position: ChainPosition | None = None,
        failure: Failure | None = None,
    ) -> tuple[JobSender, Message]:
        options = step.options
        if options.queue is not None:
            # A chain that was read from one queue must not reach just any channel of another.
            self.settings.checked(options)
        job = StoredJob(
            VERSION,
            step.job,
            step.args,
            transaction_id,
            options.tries,
            options.timeout,
            position,
            failure,
            options.hooks,
        )
        queue = self.settings.queue_named(options.queue)
        key = options.unique and key_for(queue, step.job, options.unique)
        sender = self.sender_for(queue, is_unique=key is not None)
        channel = options.channel or self.settings.default_channel
        return sender, sender.wrap(job, job_id, channel, key, headers_of(options) or None)

    def sender_for(self, queue: Queue, *, is_unique: bool = False) -> JobSender:
        if sender := self._senders.get((queue, is_unique)):
            return sender
        settings = self._sender_settings
        new = UniqueJobSender(queue, settings) if is_unique else JobSender(queue, settings, queue)
        # If two threads race here, `setdefault` gives both the same sender.
        return self._senders.setdefault((queue, is_unique), new)

    # Storing.

    async def send(self, dispatch: Dispatch, connection: object = None) -> str:
        if not dispatch.messages:
            return dispatch.id
        if self.settings.is_sync:
            with self._without_duplicates(dispatch) as fresh:
                await self.at_once.run(fresh)
            return fresh.id
        if connection is not None:
            return await _write(dispatch, connection, is_blocking=False)
        if len(dispatch.messages) == 1:
            [(sender, message)] = dispatch.messages
            stored_id = await sender.store(message)
            return stored_id if message.id == dispatch.id else dispatch.id  # It may be a group.
        try:
            async with anyio.create_task_group() as tasks:
                for sender, message in dispatch.messages:
                    tasks.start_soon(sender.store, message)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return dispatch.id

    def send_blocking(self, dispatch: Dispatch, connection: object = None) -> str:
        if not dispatch.messages:
            return dispatch.id
        if self.settings.is_sync:
            with self._without_duplicates(dispatch) as fresh:
                self.at_once.run_blocking(fresh)
            return fresh.id
        if connection is not None:
            return run_without_a_loop(_write(dispatch, connection, is_blocking=True))
        sender, _ = dispatch.messages[0]
        return sender.block_on(partial(self.send, dispatch))

    @contextmanager
    def _without_duplicates(self, dispatch: Dispatch) -> Iterator[Dispatch]:
        """For sync://, where a unique job holds its key for as long as its dispatch runs."""
        with self._running_keys.held_by([message for _, message in dispatch.messages]) as holders:
            fresh = [each for each in dispatch.messages if each[1].id not in holders]
            yield Dispatch(holders.get(dispatch.id, dispatch.id), fresh)

    def close(self) -> None:
        while self._senders:
            self._senders.popitem()[1].close()


def _refuse_unique_steps(stages: list[Stage]) -> None:
    for stage in stages:
        for step in steps_of(stage):
            if step.options.unique is not None:
                raise ConfigurationError(
                    f"job {step.job!r} is unique, and a chain would end if that step were not "
                    "stored; give it options(unique=None), or dispatch the chain from a unique job"
                )


async def _write(dispatch: Dispatch, connection: object, *, is_blocking: bool) -> str:
    """Store it in the caller's transaction, with no sender."""
    queue, *others = {sender.queue for sender, _ in dispatch.messages}
    if others:
        raise ConfigurationError("a group with a connection cannot span queues; give it one queue")
    messages = [message for _, message in dispatch.messages]
    once = any(message.key for message in messages)
    holders = await queue._write(messages, connection, is_blocking=is_blocking, once=once)
    return holders.get(dispatch.id, dispatch.id)
