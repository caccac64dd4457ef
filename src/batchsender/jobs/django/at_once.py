"""Runs a sync:// job so that it sees its caller's transaction, as a TestCase needs.

Django's connections belong to threads. Only asgiref knows which thread holds the connection of an
async caller, so every step between async and plain code goes through it.
"""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async

from ..attempt import Attempt
from ..context import RunningJob
from ..hook_set import Around
from ..places import ON_THE_LOOP, Place, is_async


def is_needed(attempt: Attempt, place: Place) -> bool:
    """asgiref serves async callers only on asyncio, and blocking ones only outside a loop."""
    if place is ON_THE_LOOP:
        return _is_on_asyncio()
    is_all_plain = attempt.is_plain and not (attempt.before or attempt.around or attempt.after)
    return not (is_all_plain or _is_on_asyncio())


async def run(attempt: Attempt, place: Place) -> None:
    attempt = replace(
        attempt,
        before=list(map(_as_async, attempt.before)),
        after=list(map(_as_async, attempt.after)),
    )
    if attempt.is_plain:
        attempt = replace(
            attempt,
            call=_as_async(attempt.call),
            is_plain=False,
            timeout=None,  # A thread cannot be interrupted.
            around=[partial(_async_manager_of, hook) for hook in attempt.around],
        )
    if place is ON_THE_LOOP:
        await attempt.run()
    else:
        async_to_sync(attempt.run_in)(ON_THE_LOOP)


def _as_async(function: Callable[..., Any]) -> Callable[..., Any]:
    return function if is_async(function) else partial(_in_the_callers_thread, function)


async def _in_the_callers_thread(function: Callable[..., Any], *args: Any) -> Any:
    def call() -> Any:
        try:
            return function(*args)
        except StopIteration as error:  # A future refuses it, and would never be done.
            raise RuntimeError("it raised StopIteration") from error

    result = await sync_to_async(call)()
    return await result if inspect.isawaitable(result) else result


def _async_manager_of(hook: Around, job: RunningJob) -> AbstractAsyncContextManager[Any]:
    manager = hook(job)
    return manager if isinstance(manager, AbstractAsyncContextManager) else _PlainManager(manager)


class _PlainManager(AbstractAsyncContextManager[None]):
    """Enters and leaves a plain context manager in the caller's thread."""

    def __init__(self, manager: AbstractContextManager[Any]) -> None:
        self._manager = manager

    async def __aenter__(self) -> None:
        await _in_the_callers_thread(self._manager.__enter__)

    async def __aexit__(self, *error: Any) -> bool:
        return bool(await _in_the_callers_thread(self._manager.__exit__, *error))


def _is_on_asyncio() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
