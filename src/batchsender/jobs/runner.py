"""The handler that runs jobs."""

import time
from functools import partial
from typing import Any

from .._core.codec import DEFAULT_CODEC, decompress
from .._core.errors import BatchSenderError, ConfigurationError, InvalidMessage
from .._core.handler import NO_LIMIT, MessageHandler
from .._core.message import Message, as_last_error, without_frames
from ..queues import Envelope, QueueError
from ..queues.worker.advice import Advice, Advisor
from ..queues.worker.job_counts import JobCounts
from . import django, endings
from .attempt import Attempt
from .catalogue import Catalogue
from .chains import TRANSIENT_ERRORS, Chains
from .deploys import NotDeployed, wait_for_a_newer_worker
from .dispatcher import Dispatcher
from .job import Job
from .places import IN_A_WORKER_THREAD, ON_THE_LOOP, OnTheLoop
from .process import ChildProcesses, Request, checked_path_of
from .timeouts import SharedTimer
from .wire import StoredJob, read_job

#: For what this worker cannot run. Only the code that knows a job knows how many tries it has.
_UNKNOWN = Advice(kind="", tries=NO_LIMIT)


class Runner(MessageHandler, Advisor):
    """Owns one worker's child processes and its timer. It runs one job in each call."""

    max_batch_messages = 1
    has_several_destinations = True  # One job's outage says nothing of the others.
    codec = DEFAULT_CODEC  # It takes bytes, so that arguments are decoded straight to their types.

    def __init__(self, dispatcher: Dispatcher, catalogue: Catalogue) -> None:
        self._dispatcher = dispatcher
        self._catalogue = catalogue
        self._chains = Chains(dispatcher, catalogue.jobs)
        self._children = ChildProcesses(dispatcher.settings.prepare_child)
        self.counts = JobCounts()
        self._timer: SharedTimer | None = None
        self._loop = ON_THE_LOOP

    async def open(self) -> None:
        self._timer = SharedTimer()
        self._loop = OnTheLoop(self._timer)

    async def aclose(self) -> None:
        if self._timer is not None:
            self._timer.stop()
        await self._children.aclose()

    async def send_batch(self, messages: list[Message], channel: str) -> list[Message]:
        [message] = messages
        if (prepared := self._prepare(message)) is None:
            return messages
        (stored, attempt), began_at = prepared, time.monotonic()
        try:
            await attempt.run(self._loop)
        except Exception as error:
            return self._end(message, attempt, began_at, error)
        self._end(message, attempt, began_at, None)
        if stored.chain is not None:
            try:
                await self._chains.go_on_with_retries(stored, stored.chain, attempt.job)
            except TRANSIENT_ERRORS as error:
                return [message.fail(f"it ran, but its chain could not go on: {error}")]
            except BatchSenderError as error:
                return [message.reject(f"it ran, but its chain cannot go on: {error}")]
        return []

    def send_blocking(self, message: Message) -> list[Message]:
        if (prepared := self._prepare(message)) is None:
            return [message]
        attempt, began_at = prepared[1], time.monotonic()
        try:
            attempt.run_blocking(IN_A_WORKER_THREAD)
        except Exception as error:
            return self._end(message, attempt, began_at, error)
        return self._end(message, attempt, began_at, None)

    def _prepare(self, message: Message) -> tuple[StoredJob, Attempt] | None:
        """None for a job that cannot run here, which it has marked."""
        try:
            stored = read_job(message.payload)
            known = self._catalogue.job_for(stored)
            attempt = self._catalogue.attempt_at(stored, known, message)
            if known._declared.process:
                self._move_to_a_child(attempt, stored, known)
        except NotDeployed as error:
            wait_for_a_newer_worker(message, error, time.time())
        except (InvalidMessage, ConfigurationError) as error:
            message.reject(str(error))
        else:
            return stored, django.with_fresh_connections(attempt)
        return None

    def _move_to_a_child(self, attempt: Attempt, stored: StoredJob, known: Job[..., Any]) -> None:
        """The before and after hooks stay in the worker, so they also hear of a kill."""
        call = attempt.call
        assert isinstance(call, partial)
        request = Request(
            attempt.job,
            checked_path_of(known.function),
            list(map(checked_path_of, attempt.around)),
            call.args,
            call.keywords,
            wants_the_result=bool(stored.chain or attempt.after),
        )
        attempt.call = partial(self._children.run, request, attempt.timeout)
        attempt.is_plain, attempt.timeout, attempt.around = False, None, ()

    def _end(
        self, message: Message, attempt: Attempt, began_at: float, error: Exception | None
    ) -> list[Message]:
        outcome = "succeeded" if error is None else endings.mark(message, error)
        seconds = time.monotonic() - began_at
        self.counts.record(attempt.job.name, outcome, seconds)
        endings.log(attempt, outcome, seconds, error)
        return [] if error is None else [message]

    # What the worker asks.

    def advise(self, envelope: Envelope) -> Advice:
        if (stored := self._job_in(envelope)) is None:
            return _UNKNOWN
        try:
            known = self._catalogue.job_for(stored)
        except NotDeployed:
            return _UNKNOWN
        declared = known._declared
        is_a_thread = known._is_plain and not declared.process
        return Advice(
            known.name,
            stored.tries or declared.tries,
            declared.retry,
            self._catalogue.timeout_of(stored, known) if is_a_thread else None,
            is_a_thread and not (stored.chain or self._needs_a_portal(stored)),
        )

    def _needs_a_portal(self, stored: StoredJob) -> bool:
        return bool(stored.hooks) or self._catalogue.hooks_for_all.may_wrap_async

    async def before_set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        errors = {}
        for envelope in envelopes:
            stored = self._job_in(envelope)
            error = str(envelope.last_error)
            if stored is not None and (position := stored.chain):
                where = f"step {position.step} of {position.last_step}, {stored.job}"
                try:
                    summary = without_frames(error)
                    if failure_job := self._chains.failure_job_of(stored, envelope.id, summary):
                        await self._dispatcher.send(failure_job)
                except TRANSIENT_ERRORS as problem:
                    raise QueueError(f"a chain's failure job was not stored: {problem}") from None
                except BatchSenderError as problem:
                    error = f"{summary}; its failure job cannot be dispatched: {problem}"
                errors[envelope] = as_last_error(f"{where}: {error}")
        for envelope, error in errors.items():
            envelope.last_error = error

    def _job_in(self, envelope: Envelope) -> StoredJob | None:
        try:
            body = envelope.body
            limit = self._dispatcher.settings.default_queue.max_unpacked_bytes
            encoding = envelope.format.content_encoding
            return read_job(decompress(body, encoding, limit) if encoding else body)
        except Exception:  # The worker will set it aside, with the reason.
            return None
