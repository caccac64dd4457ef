"""Carries chains on. A step is acknowledged after the next is stored, so a crash loses none."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import anyio
import msgspec

from .._core.errors import BufferFull, DeliveryFailed, InvalidMessage, SenderClosed
from ..queues import QueueError
from .arguments import to_json
from .context import RunningJob
from .dispatcher import Dispatch, Dispatcher
from .groups import ENDED, entry_for, read_entries
from .job import Job
from .wire import ChainPosition, Failure, SharedRest, Stage, StoredJob, takers_of

#: How long a step that has run waits for the next to be stored, before it uses a try.
STORING_SECONDS = 60.0
STORING_PAUSE = 0.5

#: The errors of storing that may pass if it is tried again.
TRANSIENT_ERRORS = (DeliveryFailed, QueueError, BufferFull, SenderClosed)


class Chains:
    """Dispatches what follows a step. It keeps no state."""

    def __init__(self, dispatcher: Dispatcher, registered: Mapping[str, Job[..., Any]]) -> None:
        self._dispatcher = dispatcher
        self._settings = dispatcher.settings
        self._registered = registered

    async def go_on_with_retries(
        self, stored: StoredJob, position: ChainPosition, job: RunningJob
    ) -> None:
        """Retry here, because giving the message back to the queue would run its job again."""
        deadline = anyio.current_time() + STORING_SECONDS
        while True:
            try:
                return await self.go_on(stored, position, job, self._dispatcher.send)
            except TRANSIENT_ERRORS:
                if anyio.current_time() >= deadline:
                    raise
            await anyio.sleep(STORING_PAUSE)

    async def go_on(
        self,
        stored: StoredJob,
        position: ChainPosition,
        job: RunningJob,
        send: Callable[[Dispatch], Awaitable[object]],
    ) -> None:
        async def send_the_next(rest: list[Stage], result: Any) -> None:
            onward = ChainPosition(position.id, position.step + 1, rest[1:], position.on_failure)
            stage = self._with_argument(rest[0], result)
            await send(self._dispatcher.prepare_stage(stage, onward, stored.transaction_id))

        if not (rest := position.rest):
            return
        if position.member is None:
            if isinstance(rest, SharedRest):
                raise InvalidMessage("it shares the rest of its chain, but is in no group")
            if not job.ends_its_chain:
                await send_the_next(rest, job.result)
            return
        store = self._settings.default_queue
        group = f"{position.id}-{position.step}"
        mine = ENDED if job.ends_its_chain else self._members_result(job.result, rest)
        entries = await store._join(group, *position.member, entry_for(mine, rest))
        if entries is None:  # Other members have yet to finish.
            return
        results, stages = read_entries(entries, rest)
        if ENDED not in results:
            await send_the_next(stages, msgspec.Raw(b"[%b]" % b",".join(results)))
        with suppress(QueueError):  # A few stale rows are better than a second run.
            await store._forget(group)

    def _members_result(self, result: Any, rest: list[Stage] | SharedRest) -> bytes:
        takers = rest.takers if isinstance(rest, SharedRest) else takers_of(rest[0])
        for name, parameter in takers:
            if known := self._registered.get(name):
                known._arguments.check_item(parameter, result)
        return bytes(to_json(result if takers else None, "its result"))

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
        return stage.given(data)

    def failure_job_of(self, stored: StoredJob, job_id: str, error: str) -> Dispatch | None:
        if stored.chain is None or (step := stored.chain.on_failure) is None:
            return None
        failure = Failure(stored.chain.step, stored.job, job_id, error)
        step = self._with_argument(step, to_json(failure, "the failure"))
        return self._dispatcher.prepare_failure_job(step, failure, stored.transaction_id)
