"""The ways in that take the sender's lock: an offer, which never waits, and a put, which may."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import TIMEOUT_MAX
from typing import Any, TypeVar

import anyio.lowlevel

from ..binding import HandlerBinding
from ..engine.admission import Offer
from ..engine.completion import Receipt, Wake
from ..engine.put_waiters import PutRequest
from ..errors import DeliveryFailed, WouldDeadlock
from ..forks import notice_a_fork
from ..message import Message
from .lifecycle import Lifecycle
from .lock import LOCK_TIMEOUT, Unavailable
from .loop import Waiter

T = TypeVar("T")


def offer(lifecycle: Lifecycle, binding: HandlerBinding, messages: list[Message]) -> None:
    """Accept all of the messages, which share a channel, or raise."""
    notice_a_fork()
    try:
        _ask(lifecycle, lifecycle.state.admission.offer, binding, messages, timeout=LOCK_TIMEOUT)
    except Unavailable:
        _offer_later(lifecycle, [(binding, messages)])


def offer_together(lifecycle: Lifecycle, offers: list[Offer]) -> None:
    """As `offer`, for several channels."""
    notice_a_fork()
    try:
        _ask(lifecycle, lifecycle.state.admission.offer_together, offers, timeout=LOCK_TIMEOUT)
    except Unavailable:
        _offer_later(lifecycle, offers)


def _ask(lifecycle: Lifecycle, change: Callable[..., T], *args: Any, timeout: float = -1) -> T:
    """As `Lifecycle.change`, for a change that needs room."""
    state, session = lifecycle.state, lifecycle.session
    if state.failures and session is not None and session.is_current_handler():
        change = partial(state.admission.for_a_handler, change)
    return lifecycle.change(change, *args, timeout=timeout)  # type: ignore[arg-type]


def _offer_later(lifecycle: Lifecycle, offers: list[Offer]) -> None:
    """Answer now from a rough reading, and accept the messages once the lock is free."""
    state = lifecycle.state
    admission = state.admission
    for _, messages in offers:
        if refusal := admission.foresee_refusal(messages):
            state.lock.postpone(partial(admission.refuse_together, offers, refusal))
            raise refusal from None

    def accept() -> None:
        for binding, messages in offers:
            admission.offer(binding, messages, state.clock(), force=True)
        if lifecycle.session is not None:
            lifecycle.session.notice_latecomers()

    for _, messages in offers:
        if reservation := admission.reservations.get(messages[0].channel):
            reservation.drain()  # Otherwise the caller's next message could get in first.
    state.lock.postpone(accept)


async def put(
    lifecycle: Lifecycle, binding: HandlerBinding, message: Message, timeout: float | None
) -> None:
    await anyio.lowlevel.checkpoint_if_cancelled()
    # With a spool, a `put` must wait for its commit, so it never uses a reservation.
    reservations = lifecycle.state.admission.reservations
    reservation = None if binding.is_spooled else reservations.get(message.channel)
    if reservation is None or reservation.binding is not binding or not reservation.take(message):
        room = Waiter()
        with _waiting(lifecycle, binding, message, room.wake, timeout, True) as waits:
            for seconds in waits:
                await room.wait(seconds)


def put_blocking(
    lifecycle: Lifecycle, binding: HandlerBinding, message: Message, timeout: float | None
) -> None:
    # Unlike an Event, a SimpleQueue is safe to wake from a signal handler.
    room: SimpleQueue[None] = SimpleQueue()
    wake = partial(room.put, None)
    timeout = None if timeout is None else min(max(timeout, 0), TIMEOUT_MAX)
    try:
        with _waiting(lifecycle, binding, message, wake, timeout, False) as waits:
            for seconds in waits:
                with suppress(Empty):
                    room.get(timeout=seconds)
    except Unavailable:
        raise WouldDeadlock("put_blocking() interrupted the sender; use enqueue()") from None


async def send(
    lifecycle: Lifecycle, binding: HandlerBinding, message: Message, timeout: float | None
) -> None:
    """Put the message, and wait for its end."""
    if deadlock := lifecycle.why_waiting_cannot_end("send()"):
        raise deadlock
    state, waiter = lifecycle.state, Waiter()
    receipt = Receipt(waiter.wake)
    state.completions.receipts[message] = receipt
    try:
        await put(lifecycle, binding, message, timeout)
        lifecycle.change(state.end_linger, message.channel)
        await waiter.wait()
    finally:
        state.completions.receipts.pop(message, None)
    if not receipt.was_sent:
        raise DeliveryFailed(message)


@contextmanager
def _waiting(
    lifecycle: Lifecycle,
    binding: HandlerBinding,
    message: Message,
    wake: Wake,
    timeout: float | None,
    may_yield: bool,
) -> Iterator[Iterable[float | None]]:
    """Join the waiting puts, yield how long to wait for `wake`, and then claim the place."""
    notice_a_fork()
    waiters = lifecycle.state.put_waiters
    deadlock = lifecycle.why_waiting_cannot_end("waiting for room")
    request = PutRequest(binding, message, wake, deadlock, may_yield)
    try:
        must_wait = _ask(lifecycle, waiters.join, request)
        yield request.waits(timeout) if must_wait else ()
        if must_wait:
            lifecycle.change(waiters.claim, request)
    except BaseException:
        lifecycle.change_when_safe(waiters.withdraw, request)
        raise
