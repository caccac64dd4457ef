"""The handler that runs jobs, and carries their chains on."""

from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
import msgspec

from .._core.codec import DEFAULT_CODEC, decompress
from .._core.delivery_headers import DELIVERY_HEADERS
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
from ..queues.worker.advice import NO_ADVICE, Advice, Advisor
from .arguments import to_json
from .attempt import attempt
from .context import JobRejected, RunningJob
from .dispatcher import Dispatch, Dispatcher
from .job import Hook, Job
from .wire import ChainPosition, Failure, Stage, Step, StoredJob, read_job, steps_of

#: How long a step that has run waits for the next to be stored, before it uses a try.
STORING_SECONDS = 60.0
STORING_PAUSE = 0.5

#: The errors of storing that may pass if it is tried again.
_TRANSIENT_ERRORS = (DeliveryFailed, QueueError, BufferFull, SenderClosed)
#: In position of a group's results, when one of its members has ended the chain.
_ENDED = object()


class Runner(MessageHandler, Advisor):
    """Runs one job in each call, on the worker's loop or, with sync://, on the caller's.

    It keeps no state. `registered` and the hooks belong to the Jobs, which goes on adding to them.
    """

    max_batch_messages = 1
    codec = DEFAULT_CODEC  # It takes bytes, so that arguments are decoded straight to their types.

    def __init__(
        self,
        dispatcher: Dispatcher,
        registered: Mapping[str, Job[..., Any]],
        before: list[Hook],
        after: list[Hook],
    ) -> None:
        self._dispatcher = dispatcher
        self._settings = dispatcher.settings
        self._registered = registered
        self._before = before
        self._after = after

    async def send_batch(self, messages: list[Message], channel: str) -> list[Message]:
        [message] = messages
        try:
            stored = read_job(message.payload)
            job, run = self._prepare(stored, message)
        except (InvalidMessage, ConfigurationError) as error:
            return [message.reject(str(error))]
        try:
            await run()
        except JobRejected as error:
            return [message.reject(str(error))]
        except Exception as error:
            message.fail(describe(error))  # Even a DestinationError uses a try.
            raise
        if stored.chain is not None:
            try:
                await self._continue_chain_with_retries(stored, stored.chain, job)
            except _TRANSIENT_ERRORS as error:
                return [message.fail(f"it ran, but its chain could not go on: {error}")]
            except BatchSenderError as error:
                return [message.reject(f"it ran, but its chain cannot go on: {error}")]
        return []

    async def run_now(self, first: Dispatch) -> None:
        """For sync://, where there is one try and errors reach the caller."""
        waiting: deque[Message] = deque()

        async def add_to_waiting(dispatch: Dispatch) -> None:
            waiting.extend(message for _, message in dispatch.messages)

        await add_to_waiting(first)
        while waiting:
            message = waiting.popleft()
            if message.headers:
                message.headers = {
                    n: v for n, v in message.headers.items() if n not in DELIVERY_HEADERS
                }
            stored = read_job(message.payload)
            try:
                job, run = self._prepare(stored, message)
                await run()
                if stored.chain is not None:
                    await self._continue_chain(stored, stored.chain, job, add_to_waiting)
            except Exception as error:
                await self._dispatch_failure_job(stored, message.id, describe(error))
                raise

    def _prepare(self, stored: StoredJob, message: Message) -> tuple[RunningJob, Any]:
        if (known := self._registered.get(stored.job)) is None:
            raise InvalidMessage(
                f"no job is named {stored.job[:100]!r}; register it in the worker, and retry"
            )
        args, kwargs = known._arguments.decode(stored.args)
        job = RunningJob(
            message.id,
            known.name,
            message.channel,
            message.retry_count + 1,
            message.headers or {},
            stored.transaction_id,
            stored.failure,
        )
        timeout = stored.timeout or known._options.timeout or self._settings.timeout
        call = partial(known._run, *args, **kwargs)
        before = self._before + known.before
        after = known.after + self._after
        return job, partial(attempt, job, call, timeout, before, after)

    # Chains. A step is acknowledged only after the next is stored, so a crash loses none.

    async def _continue_chain_with_retries(
        self, stored: StoredJob, position: ChainPosition, job: RunningJob
    ) -> None:
        """Retry here, because giving the message back to the queue would run its job again."""
        deadline = anyio.current_time() + STORING_SECONDS
        while True:
            try:
                return await self._continue_chain(stored, position, job, self._dispatcher.send)
            except _TRANSIENT_ERRORS:
                if anyio.current_time() >= deadline:
                    raise
            await anyio.sleep(STORING_PAUSE)

    async def _continue_chain(
        self,
        stored: StoredJob,
        position: ChainPosition,
        job: RunningJob,
        send: Callable[[Dispatch], Awaitable[object]],
    ) -> None:
        if (job.ends_its_chain and position.member is None) or not position.rest:
            return
        following, *rest = position.rest
        result = job.result
        store = self._settings.default_queue
        group = f"{position.id}-{position.step}"
        if position.member is not None:
            # An empty result tells the group that this member has ended the chain.
            mine = b"" if job.ends_its_chain else self._members_result(result, following)
            results = await store._join(group, *position.member, mine)
            if results is None:  # Other members have yet to finish.
                return
            result = msgspec.Raw(b"[%b]" % b",".join(results)) if all(results) else _ENDED
        if result is not _ENDED:
            onward = ChainPosition(position.id, position.step + 1, rest, position.on_failure)
            stage = self._with_argument(following, result)
            await send(self._dispatcher.prepare_stage(stage, onward, stored.transaction_id))
        if position.member is not None:
            with suppress(QueueError):  # A few stale rows are better than a second run.
                await store._forget(group)

    def _members_result(self, result: Any, following: Stage) -> bytes:
        open_ones = {(step.job, step.takes) for step in steps_of(following) if step.takes}
        for name, parameter in open_ones:
            if known := self._registered.get(name):
                known._arguments.check_item(parameter, result)
        return bytes(to_json(result if open_ones else None, "its result"))

    def _with_argument(self, stage: Stage, value: Any) -> Any:
        """The stage, with `value` for each argument that was left open."""
        if isinstance(stage, list):
            return [self._with_argument(step, value) for step in stage]
        if stage.takes is None:
            return stage
        known = self._registered.get(stage.job)
        if known is None or isinstance(value, msgspec.Raw):
            data = to_json(value, "its result")
        else:
            data = known._arguments.encode(stage.takes, value)
        return Step(stage.job, {**stage.args, stage.takes: data}, None, stage.options)

    async def _dispatch_failure_job(self, stored: StoredJob, job_id: str, error: str) -> None:
        if stored.chain is not None and (step := stored.chain.on_failure):
            failure = Failure(stored.chain.step, stored.job, job_id, error)
            step = self._with_argument(step, to_json(failure, "the failure"))
            dispatch = self._dispatcher.prepare_failure_job(step, failure, stored.transaction_id)
            await self._dispatcher.send(dispatch)

    # What the worker asks.

    def advise(self, envelope: Envelope) -> Advice:
        if (stored := self._job_in(envelope)) is None:
            return NO_ADVICE
        if (known := self._registered.get(stored.job)) is None:
            return Advice(None, stored.tries)
        return Advice(known.name, stored.tries or known._options.tries)

    async def before_set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        errors = {}
        for envelope in envelopes:
            stored = self._job_in(envelope)
            error = str(envelope.last_error)
            if stored is not None and (position := stored.chain):
                last_step = position.step + len(position.rest)
                where = f"step {position.step} of {last_step}, {stored.job}"
                try:
                    await self._dispatch_failure_job(stored, envelope.id, error)
                except _TRANSIENT_ERRORS as problem:
                    raise QueueError(f"a chain's failure job was not stored: {problem}") from None
                except BatchSenderError as problem:
                    error = f"{error}; its failure job cannot be dispatched: {problem}"
                errors[envelope] = as_last_error(f"{where}: {error}")
        for envelope, error in errors.items():
            envelope.last_error = error

    def _job_in(self, envelope: Envelope) -> StoredJob | None:
        try:
            body = envelope.body
            limit = self._settings.default_queue.max_unpacked_bytes
            encoding = envelope.format.content_encoding
            return read_job(decompress(body, encoding, limit) if encoding else body)
        except Exception:  # The worker will set it aside, with the reason.
            return None
