"""One lease: which of its messages go to the handler, and what becomes of each. It never waits."""

from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from math import ceil

from msgspec.structs import asdict, replace

from ..._core.binding import HandlerBinding
from ..._core.codec import BINARY, JsonCodec, decompress, format_of, is_built_in, kind_of
from ..._core.handler import Outcome, describe
from ..._core.message import Format, History, Message, as_last_error, explain_giving_up, history_of
from ..delivery import ENCODED
from ..envelope import ABANDONED, Envelope
from .poller import ChannelPoller
from .settings import WorkerSettings

ALONE_AFTER_DEATHS = 2
SCATTERED_PARTS = 4


class Lease:
    """Owns the leased envelopes, each in one of `running`, `done`, `failed` and `released`."""

    def __init__(
        self, poller: ChannelPoller, leased: list[Envelope], settings: WorkerSettings
    ) -> None:
        self._poller = poller
        #: Those whose lease is renewed, because the queue has not heard of their end.
        self.held = dict.fromkeys(leased)
        self.has_failed_before = any(each.last_error for each in leased)
        self._tries = {each: poller.tries_of(each) or settings.tries for each in leased}
        #: False if it has a message that must not share a call.
        self.may_be_larger = True
        self.running: dict[Message, Envelope] = {}
        # What the queue is yet to hear.
        self.done: list[Envelope] = []
        self.failed: list[Envelope] = []
        self.released: defaultdict[float, list[Envelope]] = defaultdict(list)  # By delay.

    def choose(self, max_unpacked_bytes: int, now: float) -> None:
        """Fill `running` with as many as one call may have."""
        binding, most, unfit = self._poller.binding, len(self.held), set(self.failed)
        envelopes = [each for each in self.held if each not in unfit]
        has_a_single_try = self._poller.is_one_by_one and 1 in self._tries.values()
        if has_a_single_try or any(each.attempts > 1 for each in envelopes):
            envelopes = list(filter(self._has_a_try_left, envelopes))
            if not self._poller.is_ordered:
                envelopes.sort(key=self._largest_batch_for)
            most = self._longest_start_of(envelopes)
            self.may_be_larger = most > 1
        room = min(binding.handler.max_batch_bytes, max_unpacked_bytes)
        for position, envelope in enumerate(envelopes):
            try:
                message = _message_of(envelope, self._poller.name, binding, max_unpacked_bytes)
            except Exception as error:
                self._set_aside_untried(envelope, f"its handler cannot take it: {_why(error)}")
                continue
            room -= message._size
            if self.running and (position >= most or room < 0):
                self.give_back(envelopes[position:])
                break
            message._accepted_at = now
            self.running[message] = envelope

    def is_crash_suspect(self, envelope: Envelope) -> bool:
        """Such a message runs with nothing else in the process, so a crash costs no other a try."""
        if envelope.last_error != ABANDONED:
            return False
        return envelope.attempts > min(ALONE_AFTER_DEATHS, self._tries[envelope] - 1)

    def _has_a_try_left(self, envelope: Envelope) -> bool:
        if envelope.attempts <= self._tries[envelope]:
            return True
        why = f"failed {envelope.attempts - 1} attempt(s); last error: {envelope.last_error}"
        self._set_aside_untried(envelope, why)
        return False

    def _longest_start_of(self, envelopes: list[Envelope]) -> int:
        """How many of the first may share a call."""
        most = len(self.held)
        for count, envelope in enumerate(envelopes):
            most = min(most, self._largest_batch_for(envelope))
            if most <= count:
                return count
        return min(most, len(envelopes))

    def _largest_batch_for(self, envelope: Envelope) -> int:
        """Batches shrink with each attempt, so that one bad message dooms no other."""
        attempts, tries = envelope.attempts, self._tries[envelope]
        if self.is_crash_suspect(envelope):
            return 0
        # Those with a single try may share a call, but must not wait where another can kill them.
        if attempts == tries and (tries > 1 or self._poller.is_one_by_one):
            return 1
        return (
            max(1, self._poller.usual >> 2 * (attempts - 1)) if attempts > 1 else self._poller.most
        )

    def _set_aside_untried(self, envelope: Envelope, why: str) -> None:
        envelope.attempts -= 1
        envelope.last_error = as_last_error(why)
        self.failed.append(envelope)

    def give_back(self, envelopes: list[Envelope], delay: float = 0) -> None:
        """Release them, with this attempt not counted."""
        for envelope in envelopes:
            envelope.attempts -= 1
        self.released[delay] += envelopes

    def give_back_the_rest(self, delay: float = 0) -> None:
        self.give_back(list(self.running.values()), delay)
        self.running.clear()

    def scatter_the_rest(self, longest_delay: float, random: Callable[[], float]) -> None:
        """Give them back to return at different times, in case one breaks the destination."""
        step = longest_delay / SCATTERED_PARTS
        for envelope in self.running.values():
            self.give_back([envelope], step * (1 + int(random() * SCATTERED_PARTS)))
        self.running.clear()

    def take_reports(self) -> tuple[list[Envelope], list[Envelope], dict[float, list[Envelope]]]:
        """What is done, failed and released, and has not been reported yet."""
        reports = self.done, self.failed, self.released
        self.done = []
        self.failed = []
        self.released = defaultdict(list)
        return reports

    def judge(self, outcome: Outcome, jitter: float) -> list[Message]:
        """Return those that are given up. What waits for no set time stays in `running`."""
        self.done += map(self.running.pop, outcome.sent)
        given_up = list(outcome.rejected)
        for message in outcome.failed + outcome.delayed:
            envelope = self.running[message]
            envelope.last_error = message.last_error or envelope.last_error
            if delay := history_of(message).retry_after:
                # Rounding up lets messages share a request to the queue.
                self.give_back([self.running.pop(message)], ceil(delay * 10) / 10)
                continue
            if message.verdict != "failed":
                continue
            if envelope.attempts < self._tries[envelope]:
                delay = self._poller.destination.policy.delay(envelope.attempts, jitter)
                self.released[delay].append(self.running.pop(message))
            else:
                explain_giving_up([message], f"failed {envelope.attempts} attempt(s)")
                given_up.append(message)
        for message in given_up:
            self.running[message].last_error = message.last_error
            self.failed.append(self.running.pop(message))
        return given_up


def _message_of(
    envelope: Envelope, channel: str, binding: HandlerBinding, max_bytes: int
) -> Message:
    """The message in the form that the handler takes, encoded no more than once."""
    body, body_format, codec = envelope.body, envelope.format, binding.handler.codec
    headers = envelope.headers and deepcopy(envelope.headers)
    is_marked = bool(headers and headers.pop(ENCODED, None))
    message = Message(
        body, channel, envelope.key, headers or None, body_format, len(body), 0, envelope.id
    )
    if envelope.attempts > 1 or envelope.last_error:
        message._history = History(envelope.attempts - 1, envelope.last_error)
    if is_marked and codec is not None and not is_built_in(codec):
        return binding.adopt(message)
    if is_marked:
        history_of(message).encoded_form = body, body_format

    if body_format.content_encoding:
        body = message.payload = decompress(body, body_format.content_encoding, max_bytes)
        body_format = message.format = format_of(body_format.content_type)
        message._size = len(body)
    if type(codec) is not JsonCodec:  # That one would only make the same bytes again.
        message.payload, message.format = binding.decode(body, body_format, channel), None
    if binding.is_plain and len(body) <= binding.max_size:
        return message
    message = binding.adopt(message)
    if message.format == envelope.format and _is_custom(envelope.format):
        message.payload = envelope.body  # The same codec made it, and `decode` could not undo that.
    if message.format is not None and type(envelope.format) is not Format:
        # A driver's own kind of format has more to pass on, such as AMQP properties.
        message.format = replace(envelope.format, **asdict(message.format))
    return message


def _is_custom(body_format: Format) -> bool:
    content_type = body_format.content_type
    return kind_of(content_type) is None and content_type != BINARY.content_type


def _why(error: Exception) -> str:
    if isinstance(error, UnicodeError):  # Its own words quote a byte of the payload.
        return "its text is not UTF-8"
    return describe(error).rpartition("\n")[2]
