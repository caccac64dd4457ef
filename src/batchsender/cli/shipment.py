"""Sends a stream of events, and knows at any moment which of them have arrived."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import msgspec

from .._core.errors import (
    BatchRefused,
    ConfigurationError,
    DestinationError,
    InvalidMessage,
    SenderClosed,
)
from .._core.handler import MessageHandler, describe, read_outcome
from .._core.log_throttle import GIVEN_UP
from .._core.message import Message
from .._core.runtime.wrapper import HandlerWrapper
from .._core.sender import QueueMessageSender
from .._core.settings import MIB, RetryPolicy, SenderSettings
from .events import Event, Events, Place, key_of
from .exits import Exit
from .terminal import complain

TICK_SECONDS = 0.02
#: More refused lines than this, with none accepted between, are the receiver's own fault.
MOST_REFUSED_IN_A_ROW = 10
LAST_SECONDS = 2.0  # after a stop: for what was read already, and again for calls under way

Span = list[int | None]  # the first and last number; None is the end of the input


@dataclass
class Summary:
    sent: int
    skipped: int
    not_sent: list[Span]
    unknown: list[Span]  # handed to the destination, which never answered
    unit: str


class Books(HandlerWrapper):
    """Sees each message go in, and each confirmation come back."""

    def __init__(self, handler: MessageHandler) -> None:
        super().__init__(handler)
        self.offering = self.last_taken = Place(0, 0, 0)
        self.unconfirmed: dict[Message, Place] = {}
        self.unanswered: set[Message] = set()
        self._refused: set[Message] = set()  # Alone, since the last confirmation.
        self.sent = self.calls = 0
        self.is_shut = False
        self.mistake: ConfigurationError | None = None  # which no waiting will cure

    def check(self, message: Message) -> None:
        self.inner.check(message)
        self.unconfirmed[message] = self.offering
        self.last_taken = self.offering

    async def send_batch(self, messages: list[Message], channel: str) -> list[Message]:
        if self.is_shut:  # a call that the close cut off would leave their fate in doubt
            raise DestinationError("the command has stopped")
        batch, new = list(messages), set(messages) - self.unanswered
        self.unanswered |= new
        self.calls += 1
        try:
            failed = list(await super().send_batch(messages, channel))
        except Exception as error:
            self.unanswered -= new
            if isinstance(error, BatchRefused) and self._is_to_blame(batch):
                return [batch[0].reject(describe(error))]
            if isinstance(error, ConfigurationError):
                self.mistake, self.is_shut = error, True
            raise
        finally:
            self.calls -= 1
        self.unanswered -= new
        for message in read_outcome(batch, failed, None).sent:
            self.sent += self.unconfirmed.pop(message, None) is not None
            self.unanswered.discard(message)
            self._refused.clear()
        return failed

    def _is_to_blame(self, refused: list[Message]) -> bool:
        """Lines go in order, so no later one can show the sender that the receiver accepts others.

        The input still has a line that is named wrongly, so two refusals of it alone are enough.
        """
        if len(refused) > 1 or len(self._refused) > MOST_REFUSED_IN_A_ROW:
            return False
        was_refused = refused[0] in self._refused
        self._refused.update(refused)
        return was_refused


class Shipment:
    """A thread reads, since a pipe may keep it waiting for ever. The loop sends and watches."""

    def __init__(
        self,
        events: Events,
        handler: MessageHandler,
        channel: str,
        *,
        ordered: bool,
        key_field: str | None,
        skip_bad: bool,
        timeout: float,
    ) -> None:
        self._events, self._channel, self._key_field = events, channel, key_field
        self._skip_bad, self._timeout = skip_bad, timeout
        self._books = Books(handler)
        self._skipped = 0
        self._has_skipped_several_lines = False  # As one value.
        self._has_read_all = False
        self._stop_reading = False
        self._bad_line: int | None = None
        self.exit = Exit.DONE
        settings = SenderSettings(
            max_pending=5000,
            max_pending_bytes=16 * MIB,
            handler_timeout=timeout + 2 * LAST_SECONDS,
            retry=RetryPolicy(max_delay=1),
        )
        # What is given up, or left at the end, is reported here by its line instead.
        logger = logging.Logger("batchsender.send", logging.WARNING)
        logger.parent = logging.root
        logger.addFilter(lambda line: not self._books.is_shut and line.msg != GIVEN_UP.text)
        self._sender = QueueMessageSender(settings, on_failure=self._note_given_up, logger=logger)
        self._sender.add_message_handler(self._books, channel, ordered=ordered)

    def interrupt(self, code: Exit) -> None:
        """Safe from a signal handler."""
        self._stop_reading, self.exit = True, code

    async def run(self, on_progress: Callable[[int], None]) -> None:
        books, reader = self._books, threading.Thread(target=self._read, daemon=True)
        await self._sender.start()
        reader.start()
        sent, moved_at = 0, time.monotonic()
        while (reader.is_alive() and not self._stop_reading) or self._is_sending():
            await asyncio.sleep(TICK_SECONDS)
            on_progress(books.sent)
            if books.sent > sent or not self._is_sending():
                sent, moved_at = books.sent, time.monotonic()
            if self.exit in (Exit.INTERRUPTED, Exit.TERMINATED):
                await self._sender.wait_for_idle(LAST_SECONDS)
                break
            if books.mistake is not None:
                complain(f"Error: {books.mistake}")
                self.exit = Exit.INCOMPLETE if books.sent else Exit.MISUSE
                break
            if time.monotonic() - moved_at > self._timeout:
                self._give_up()
                break
        self._stop_reading = books.is_shut = True
        deadline = time.monotonic() + LAST_SECONDS
        while books.calls and time.monotonic() < deadline:
            await asyncio.sleep(TICK_SECONDS)
        await self._sender.aclose(0)

    def _is_sending(self) -> bool:
        return self._sender.pending_message_count > 0

    def _give_up(self) -> None:
        cause = self._sender.health().channels[self._channel].last_error or "it does not answer"
        complain(f"Error: the destination took nothing for {self._timeout:g} s: {cause}")
        self.exit = Exit.UNREACHABLE

    def _read(self) -> None:
        try:
            for event in self._events:
                if self._stop_reading:
                    return
                self._books.offering = event.place
                if fault := event.fault or self._offer(event):
                    self._note_bad(fault)
                    if event.is_fatal or not self._skip_bad:
                        self._bad_line = event.place.line
                        return
                    self._note_skipped(event.place)
                    self._books.last_taken = self._books.offering
            self._has_read_all = True
        except SenderClosed:
            pass
        except Exception as error:
            if not self._stop_reading:
                self._note_bad(f"the input cannot be read: {describe(error)}")

    def _offer(self, event: Event) -> str | None:
        try:
            key = None if self._key_field is None else key_of(event.body, self._key_field)
            self._sender.put_blocking(msgspec.Raw(event.body), self._channel, key=key)
        except (InvalidMessage, msgspec.DecodeError) as error:
            return f"{self._events.numbering.name(event.place)} cannot be sent: {error}"
        return None

    async def _note_given_up(self, messages: list[Message]) -> None:
        for message in () if self._books.is_shut else messages:
            if place := self._books.unconfirmed.get(message):
                where = self._events.numbering.name(place)
                self._note_bad(f"{where} was refused: {message.last_error}")
                if self._skip_bad:
                    del self._books.unconfirmed[message]
                    self._note_skipped(place)
                else:
                    self._stop_reading = True

    def _note_skipped(self, place: Place) -> None:
        self._skipped += 1
        self._has_skipped_several_lines |= place.last_line > place.line

    @property
    def skipped_noun(self) -> str:
        """What the summary's `skipped` counts."""
        return "value" if self._has_skipped_several_lines else self._events.numbering.unit

    def _note_bad(self, fault: str) -> None:
        complain(f"Error: {fault}")
        self.exit = self.exit or Exit.INCOMPLETE

    def summary(self) -> Summary:
        """Once `run` has ended. The reader may still be on its way out."""
        books = self._books
        has_read_all, last = self._has_read_all, books.last_taken
        left = {each: place for each, place in books.unconfirmed.copy().items() if place <= last}
        not_sent = [place for each, place in left.items() if each not in books.unanswered]
        unknown = [place for each, place in left.items() if each in books.unanswered]
        unread_line = self._bad_line or last.last_line + 1
        unread = Place(last.item + 1, unread_line, unread_line)
        unit = self._events.numbering.unit
        spans = _spans(not_sent if has_read_all else [*not_sent, unread], unit)
        if not has_read_all:
            spans[-1][1] = None
        return Summary(books.sent, self._skipped, spans, _spans(unknown, unit), unit)


def _spans(places: Iterable[Place], unit: str) -> list[Span]:
    """Neighbouring events make one span, whatever blank lines lie between them."""
    spans: list[Span] = []
    previous = -1
    for place in sorted(places):
        first, last = (place.line, place.last_line) if unit == "line" else (place.item, place.item)
        if place.item == previous + 1:
            spans[-1][1] = last
        else:
            spans.append([first, last])
        previous = place.item
    return spans
