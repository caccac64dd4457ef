"""With a spool, a `put` holds its place until its message is committed."""

from copy import copy

from ..engine.put_waiters import PutRequest, PutWaiters
from ..errors import SpoolError
from .admission import SpoolAdmission
from .binding import UNWRITTEN
from .journal import spooled


class SpoolPutWaiters(PutWaiters):
    _admission: SpoolAdmission

    def _must_yield(self, request: PutRequest) -> bool:
        return True

    def _grant(self, request: PutRequest, now: float) -> None:
        self._admission.drain_all(now)  # so that this commit vouches for every earlier enqueue
        super()._grant(request, now)

    def _announce(self, request: PutRequest) -> None:
        request.awaits_commit = True
        self._admission.journal.requests.append(request)
        self._admission.journal.ring(True)

    def claim(self, request: PutRequest, now: float) -> None:
        if request in self._granted and spooled([request.message])[0]._row == UNWRITTEN:
            trouble = self._admission.journal.trouble or SpoolError(
                "the spool did not commit the message in time; try again, or check its disk"
            )
            raise self._admission.refuse(request.channel.name, 1, copy(trouble))
        super().claim(request, now)
        self._admission.advance(request.channel)

    def turn_everyone_away(self, now: float) -> None:
        for request in self._granted:
            request.awaits_commit = False
            self._wake_later(request.wake)
        super().turn_everyone_away(now)
