"""Turns steps into messages, and stores them through a sender for each queue."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, Protocol

import anyio
import anyio.to_thread
import msgspec

from .._core.binding import HandlerBinding
from .._core.blocking.sender import BlockingSender, blocking_lifecycle_of
from .._core.errors import ConfigurationError, InvalidMessage
from .._core.message import Message, new_id
from .._core.runtime import accepting
from .._core.sender import Headers, lifecycle_of
from .._core.settings import RetryPolicy, SenderSettings
from ..queues import Queue
from ..queues.outbox import run_without_a_loop
from .context import running
from .options import headers_of
from .settings import JobSettings
from .wire import VERSION, ChainPosition, Failure, Stage, Step, StoredJob, steps_of

#: Groups are limited because each member carries the rest of its chain.
LARGEST_GROUP = 1000


class JobSender:
    """Owns the blocking sender for one queue. Any thread or event loop may use it.

    That sender has a thread of its own, so jobs from all of them can share one write.
    """

    def __init__(self, queue: Queue, settings: SenderSettings) -> None:
        self.queue = queue
        self._sender = BlockingSender(settings, name="jobs")
        self._sender.add_message_handler(queue)
        self._lifecycle = blocking_lifecycle_of(self._sender)
        self._timeout = settings.handler_timeout

    def wrap(self, job: StoredJob, job_id: str, channel: str, headers: Headers) -> Message:
        """Encode and check the job, without storing it."""
        message = self._binding_for(channel).wrap(job, channel, None, headers)
        message._id = job_id
        return message

    async def store(self, message: Message) -> None:
        """This waits on the caller's event loop, not on the sender's."""
        if self._lifecycle.is_unused:
            await anyio.to_thread.run_sync(self._lifecycle.start_on_first_use)
        binding = self._binding_for(message.channel)
        # The public `send` takes a payload, so it cannot send a message with an id of our choice.
        await accepting.send(lifecycle_of(self._lifecycle.sender), binding, message, self._timeout)

    def block_on(self, work: Callable[[], Awaitable[str]]) -> str:
        return self._lifecycle.run("dispatch_blocking()", work)

    def close(self) -> None:
        self._sender.close()

    def _binding_for(self, channel: str) -> HandlerBinding:
        return lifecycle_of(self._lifecycle.sender).state.registry.binding_for(channel)


class Dispatch(NamedTuple):
    """The messages of one job or one group, each with its sender. They are not stored yet."""

    #: What `dispatch()` returns.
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
        self._senders: dict[Queue, JobSender] = {}

    # Preparing.

    def prepare(
        self, stages: list[Stage], on_failure: Step | None, transaction_id: str | None
    ) -> Dispatch:
        """Prepare the first stage. Raise now for whatever would stop a later one being stored."""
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
        if len(stage) > LARGEST_GROUP:
            raise InvalidMessage(f"a group has at most {LARGEST_GROUP} jobs; give each more to do")
        messages = []
        for number, step in enumerate(stage):
            own = msgspec.structs.replace(position, member=(number, len(stage)))
            messages.append(self.prepare_step(step, f"{step_id}.{number}", transaction_id, own))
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
        sender = self.sender_for(self.settings.queue_named(options.queue))
        channel = options.channel or self.settings.default_channel
        return sender, sender.wrap(job, job_id, channel, headers_of(options) or None)

    def sender_for(self, queue: Queue) -> JobSender:
        if queue not in self._senders:
            # If two threads race here, `setdefault` gives both the same sender.
            self._senders.setdefault(queue, JobSender(queue, self._sender_settings))
        return self._senders[queue]

    # Storing.

    async def send(self, dispatch: Dispatch, connection: object = None) -> str:
        if self.settings.is_sync:
            await self.at_once.run(dispatch)
        elif connection is not None:
            await _write(dispatch, connection, is_blocking=False)
        elif len(dispatch.messages) == 1:
            [(sender, message)] = dispatch.messages
            await sender.store(message)
        else:
            try:
                async with anyio.create_task_group() as tasks:
                    for sender, message in dispatch.messages:
                        tasks.start_soon(sender.store, message)
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return dispatch.id

    def send_blocking(self, dispatch: Dispatch, connection: object = None) -> str:
        if self.settings.is_sync:
            self.at_once.run_blocking(dispatch)
        elif connection is not None:
            run_without_a_loop(_write(dispatch, connection, is_blocking=True))
        else:
            sender, _ = dispatch.messages[0]
            return sender.block_on(partial(self.send, dispatch))
        return dispatch.id

    def close(self) -> None:
        while self._senders:
            self._senders.popitem()[1].close()


async def _write(dispatch: Dispatch, connection: object, *, is_blocking: bool) -> None:
    """Store it in the caller's transaction, with no sender."""
    queue, *others = {sender.queue for sender, _ in dispatch.messages}
    if others:
        raise ConfigurationError("a group with a connection cannot span queues; give it one queue")
    messages = [message for _, message in dispatch.messages]
    await queue._write(messages, connection, is_blocking=is_blocking)
