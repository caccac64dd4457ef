"""Puts a stand-in in the place of a sender's handlers, for the length of a test."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .._core.blocking.sender import BlockingSender, blocking_lifecycle_of
from .._core.engine.destination import Destination, StandIn
from .._core.errors import ConfigurationError
from .._core.handler import MessageHandler
from .._core.runtime.dead_letters import LettersToAHandler
from .._core.runtime.state import State
from .._core.sender import QueueMessageSender, lifecycle_of

#: How long the end of the block waits for a BlockingSender's messages to reach the stand-in.
FLUSH_SECONDS = 2.0


@contextmanager
def standing_in(
    fake: MessageHandler,
    sender: QueueMessageSender | BlockingSender,
    real: MessageHandler | None,
    recover: Callable[[], None],
) -> Iterator[list[MessageHandler]]:
    """Yield the handlers that are replaced."""
    blocking = blocking_lifecycle_of(sender) if isinstance(sender, BlockingSender) else None
    lifecycle = lifecycle_of(blocking.sender if blocking else sender)  # type: ignore[arg-type]
    state = lifecycle.state
    stand_ins = _stand_ins_for(state, fake, real)

    def begin(now: float) -> None:
        for destination, stand_in in stand_ins.items():
            destination.add_stand_in(stand_in, is_idle=not state.completions.unfinished)
            state.scheduler.unpark(destination)

    def end(now: float) -> None:
        state.admission.drain_all(now)
        for destination, stand_in in stand_ins.items():
            stand_in.until = state.admission.last_accepted_at
            destination.forget_trouble()

    lifecycle.change(begin)
    try:
        yield [destination.handler for destination in stand_ins]
        if blocking:
            blocking.flush_for_the_library(FLUSH_SECONDS)
    finally:
        lifecycle.change(end)
        # A call that hangs would otherwise hold its slot in the next test.
        if lifecycle.session is None or not lifecycle.session.loop.call_soon(recover):
            recover()


def _stand_ins_for(
    state: State, fake: MessageHandler, real: MessageHandler | None
) -> dict[Destination, StandIn]:
    stand_ins = {
        destination: StandIn(fake)
        for destination in state.registry.destinations.values()
        if real is None or destination.handler is real
    }
    on_failure = state.on_failure
    if (
        state.failures is not None
        and isinstance(on_failure, LettersToAHandler)
        and on_failure.inner is real
    ):
        stand_ins[state.failures.destination] = StandIn(LettersToAHandler(fake))
    if not stand_ins:
        raise ConfigurationError(
            "the sender has no such handler to replace; add its handlers first"
        )
    return stand_ins
