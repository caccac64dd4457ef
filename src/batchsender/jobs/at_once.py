"""For sync://, where a dispatch runs its job and its chain, with one try and no delay."""

from collections import deque
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial

from .._core.delivery_headers import DELIVERY_HEADERS
from .._core.handler import describe
from .._core.message import Message
from ..queues.outbox import run_without_a_loop
from . import django
from .catalogue import Catalogue
from .chains import Chains
from .dispatcher import Dispatch
from .places import ON_THE_LOOP, InAnyThread, Place
from .wire import read_job


class AtOnce:
    """Runs jobs for the caller, and lets their errors reach it. It keeps no state."""

    def __init__(self, catalogue: Catalogue, chains: Chains) -> None:
        self._catalogue = catalogue
        self._chains = chains

    def run_blocking(self, first: Dispatch) -> None:
        """In the caller's own thread, and so in any database transaction that it has open."""
        with ExitStack() as stack:
            copy_context().run(run_without_a_loop, self.run(first, InAnyThread(stack)))

    async def run(self, first: Dispatch, place: Place = ON_THE_LOOP) -> None:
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
                known = self._catalogue.job_for(stored)
                attempt = self._catalogue.attempt_at(stored, known, message)
                await django.run_at_once(attempt, place)
                if stored.chain is not None:
                    go_on = partial(self._chains.go_on, stored, stored.chain, attempt.job)
                    await place.run(partial(go_on, add_to_waiting), None)
            except Exception as error:
                if failure_job := self._chains.failure_job_of(stored, message.id, describe(error)):
                    await self.run(failure_job, place)
                raise
