"""With a spool, a `put` holds its place until its message is committed."""

from copy import copy

from ..errors import SpoolError
from ..line import Ticket, WaitingLine
from .intake import SpoolIntake
from .journal import spooled
from .route import UNWRITTEN


class SpoolLine(WaitingLine):
    _intake: SpoolIntake

    def _must_pause(self, ticket: Ticket) -> bool:
        return True

    def _grant(self, ticket: Ticket, now: float) -> None:
        self._intake.seal_all(now)  # so that this commit vouches for every earlier enqueue
        super()._grant(ticket, now)

    def _announce(self, ticket: Ticket) -> None:
        ticket.awaits_commit = True
        self._intake.journal.tickets.append(ticket)
        self._intake.journal.ring(True)

    def claim(self, ticket: Ticket, now: float) -> None:
        if ticket in self._granted and spooled([ticket.message])[0]._row == UNWRITTEN:
            trouble = self._intake.journal.trouble or SpoolError(
                "the spool did not commit the message in time; try again, or check its disk"
            )
            raise self._intake.refuse(ticket.channel.name, 1, copy(trouble))
        super().claim(ticket, now)
        self._intake.advance(ticket.channel)

    def turn_everyone_away(self, now: float) -> None:
        for ticket in self._granted:
            ticket.awaits_commit = False
            self._wake_later(ticket.wake)
        super().turn_everyone_away(now)
