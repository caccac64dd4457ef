"""Hooks as they are registered: for every job, for one, or under a name that a dispatch picks."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from .._core.errors import ConfigurationError
from .._core.runtime.adapters import check_function
from .context import RunningJob

Hook = Callable[[RunningJob], object]
#: It returns a context manager, async or plain.
Around = Callable[[RunningJob], Any]


class HookSet:
    """Owns three lists, each in the order in which its hooks were added."""

    def __init__(self, before: Iterable[Hook] = (), after: Iterable[Hook] = ()) -> None:
        self.before: list[Hook] = []
        self.around: list[Around] = []
        self.after: list[Hook] = []
        #: Whether an around hook may be async. One that returns a manager shows that only then.
        self.may_wrap_async = False
        for hook in before:
            self.add_before(hook)
        for hook in after:
            self.add_after(hook)

    def add_before(self, hook: Hook) -> None:
        check_function("a hook", hook)
        if getattr(hook, "needs_the_outcome", False):
            raise ConfigurationError("this hook needs the job's outcome; register it as after")
        self.before.append(hook)

    def add_around(self, hook: Around) -> None:
        if not callable(hook) or inspect.iscoroutinefunction(hook):
            raise ConfigurationError(
                "an around hook must yield once, where the job is to run, "
                "or return a context manager"
            )
        self.may_wrap_async |= not inspect.isgeneratorfunction(inspect.unwrap(hook))
        self.around.append(as_a_manager(hook))

    def add_after(self, hook: Hook) -> None:
        check_function("a hook", hook)
        self.after.append(hook)


def as_a_manager(hook: Around) -> Around:
    if inspect.isgeneratorfunction(hook):
        return contextmanager(hook)
    return asynccontextmanager(hook) if inspect.isasyncgenfunction(hook) else hook
