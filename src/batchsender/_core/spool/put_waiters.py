"""With a spool, a `put` holds its place until its message is committed."""

from copy import copy

from ..engine.put_waiters import PutRequest, PutWaiters
from ..errors import SpoolError
from .admission import SpoolAdmission
from .binding import is_unwritten


class SpoolPutWaiters(PutWaiters):
    """Also owns each request's `awaits_commit`. It runs under the sender's lock.

    A granted request is not woken at once. It goes into the journal, and the writer calls
    `stop_awaiting_commit` once the commit has succeeded or failed.
    """

    _admission: SpoolAdmission

    def _must_yield(self, request: PutRequest) -> bool:
        return True  # Even a put that finds room waits for its commit.

    def _grant(self, request: PutRequest, now: float) -> None:
        # Earlier enqueues must reach the journal first, so that this commit covers them too.
        self._admission.drain_all(now)
        super()._grant(request, now)

    def _announce(self, request: PutRequest) -> None:
        request.awaits_commit = True
        self._admission.journal.add_request(request)

    def stop_awaiting_commit(self, request: PutRequest) -> None:
        request.awaits_commit = False
        self._wake_later(request.wake)

    def claim(self, request: PutRequest, now: float) -> None:
        if request in self._granted and is_unwritten(request.message):
            error = self._admission.journal.error or SpoolError(
                "the spool did not commit the message in time; try again, or check its disk"
            )
            raise self._admission.refuse(request.channel.name, 1, copy(error))
        super().claim(request, now)
        self._admission.pager.advance(request.channel)

    def turn_everyone_away(self, now: float) -> None:
        for request in self._granted:
            self.stop_awaiting_commit(request)
        super().turn_everyone_away(now)
