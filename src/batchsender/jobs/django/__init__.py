"""Makes jobs work in a Django project. Django is imported only by a program that uses it.

`starting` sets Django up, `connections` looks after a worker's database connections, and
`at_once` keeps a sync:// job in its caller's transaction.
"""

import sys

from ..attempt import Attempt
from ..places import ON_THE_LOOP, Place
from .starting import import_jobs_modules, set_up

__all__ = ["import_jobs_modules", "run_at_once", "set_up", "with_fresh_connections"]


def with_fresh_connections(attempt: Attempt) -> Attempt:
    """For a worker or its child. A sync:// job must leave its caller's connection alone."""
    if not _is_in_use():
        return attempt
    from .connections import DjangoAttempt

    return DjangoAttempt.like(attempt)


async def run_at_once(attempt: Attempt, place: Place) -> None:
    """For sync://. Under Django, the job's queries run in the same thread as its caller's."""
    if _is_in_use():
        from . import at_once

        if at_once.is_needed(attempt, place):
            await at_once.run(attempt, place)
            return
    await (attempt.run() if place is ON_THE_LOOP else attempt.run_in(place))


def _is_in_use() -> bool:
    if "django.db" not in sys.modules:
        return False
    from django.conf import settings

    return bool(settings.configured)
