"""Treats each attempt as Django treats a request, so that no job gets a broken connection.

A connection belongs to the thread that opened it. An attempt may query from the thread of a plain
job, from those of an async job's plain hooks, and from the one that serves the async ORM.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import fields
from typing import Any, Self

from asgiref.sync import SyncToAsync, ThreadSensitiveContext
from django.db import Error, connections, reset_queries

from ..attempt import Attempt
from ..hook_set import Hook
from ..places import OnTheLoop, Place, is_async

_logger = logging.getLogger("batchsender.jobs")


class DjangoAttempt(Attempt):
    """Owns a thread for the async ORM, which starts only if it is used.

    By default all jobs would share one such thread, and one slow query would hold up the rest.
    """

    _orm_context: ThreadSensitiveContext

    @classmethod
    def like(cls, attempt: Attempt) -> Self:
        return cls(**{field.name: getattr(attempt, field.name) for field in fields(attempt)})

    async def run_in(self, place: Place) -> None:
        is_on_the_loop = isinstance(place, OnTheLoop)
        if is_on_the_loop:
            self.before = list(map(_for_any_thread, self.before))
            self.after = list(map(_for_any_thread, self.after))
        # Its own `async with` would share an outer context's thread, and close no connection.
        self._orm_context = ThreadSensitiveContext()
        token = SyncToAsync.thread_sensitive_context.set(self._orm_context)
        is_cancelled = False
        try:
            with nullcontext() if is_on_the_loop else _fresh_connections():
                await super().run_in(place)
        except BaseException as error:
            is_cancelled = not isinstance(error, Exception)
            raise
        finally:
            SyncToAsync.thread_sensitive_context.reset(token)
            if thread := SyncToAsync.context_to_thread_executor.pop(self._orm_context, None):
                closed = thread.submit(connections.close_all)
                thread.shutdown(wait=False)
                # A query may outlast its job's timeout. If the job did not keep its slot until
                # the query returns, each retry would take one more of the database's connections.
                if not is_cancelled:
                    await place.run(closed.exception, None)

    async def _call(self, place: Place) -> None:
        try:
            await super()._call(place)
        except Exception:
            # An after hook may want to record that the job has lost its connection.
            _check_before_the_next_query()
            if thread := SyncToAsync.context_to_thread_executor.get(self._orm_context):
                thread.submit(_check_before_the_next_query)
            raise


def _for_any_thread(hook: Hook) -> Hook:
    return hook if is_async(hook) else _fresh_connections()(hook)


@contextmanager
def _fresh_connections() -> Iterator[None]:
    _close_the_stale()
    _check_before_the_next_query()
    try:
        yield
    finally:
        _close_the_stale()
        reset_queries()
        _this_thread.kept.connections = connections.all(initialized_only=True)


def _close_the_stale() -> None:
    for connection in connections.all(initialized_only=True):
        with suppress(Error):  # Django drops a connection even if it fails to close.
            if connection.in_atomic_block:  # Django would never reconnect this one.
                _logger.warning("a job left a transaction open, so it is rolled back")
                del connections[connection.alias]
                connection.close()
            else:
                connection.close_if_unusable_or_obsolete()


def _check_before_the_next_query() -> None:
    """As with CONN_HEALTH_CHECKS. Otherwise a connection that was cut while idle costs a try."""
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.health_check_enabled = True
            connection.health_check_done = False


class _KeptConnections:
    """Owns the connections that CONN_MAX_AGE keeps open in a thread, and closes them at its end."""

    def __init__(self) -> None:
        self.connections: list[Any] = []

    def __del__(self) -> None:
        for connection in self.connections:
            # Django refuses in any other thread, so a forked child cannot close its parent's.
            with suppress(Error):
                connection.close()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.kept = _KeptConnections()


_this_thread = _ThisThread()
