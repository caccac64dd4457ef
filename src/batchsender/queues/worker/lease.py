"""One lease: where each of its messages stands, and what becomes of it. It never waits."""

from collections import defaultdict
from collections.abc import Callable, Container
from math import ceil

from ..._core.handler import Outcome
from ..._core.message import Message, as_last_error, explain_giving_up, history_of
from ..delivery import LONGEST_SECONDS
from ..envelope import LAST_CHANCE, MOST_DEATHS, Envelope
from .advice import NO_ADVICE, Advice
from .decoding import message_of, why_undecodable
from .poller import ChannelPoller
from .settings import USUAL_TRIES, WorkerSettings

SCATTERED_PARTS = 4
#: Time does not cure a message that its receiver refuses, so by default it gets a few quick tries.
TRIES_IF_REFUSED = 10


class Lease:
    """Owns the leased envelopes.

    Each goes from `waiting` to `running`, and then to `done`, `failed` or `released`.
    """

    def __init__(
        self,
        poller: ChannelPoller,
        settings: WorkerSettings,
        leased: list[Envelope],
        unfit: list[Envelope],
    ) -> None:
        self._poller = poller
        self._tries = settings.tries
        advisor = poller.advisor
        self._advice = {each: advisor.advise(each) for each in leased} if advisor else {}
        #: Those whose lease is renewed, because the queue has not heard of their end.
        self.held = dict.fromkeys(leased + unfit)
        #: Those that the queue no longer counts as ours.
        self.lost: set[Envelope] = set()
        #: Later leases of the same messages, by the envelope whose outcome they will share.
        self.twins: dict[Envelope, list[Envelope]] = {}
        self.has_failed_before = any(each.last_error for each in leased)
        self.waiting = leased
        self.running: dict[Message, Envelope] = {}
        # What the queue is yet to hear.
        self.done: list[Envelope] = []
        self.failed = unfit
        self.released: defaultdict[float, list[Envelope]] = defaultdict(list)  # By delay.

    def advice_of(self, envelope: Envelope) -> Advice:
        return self._advice.get(envelope, NO_ADVICE)

    def name_of(self, envelope: Envelope) -> str:
        """For a log line."""
        kind = self.advice_of(envelope).kind
        return f"job {kind} {envelope.id!r}" if kind else f"message {envelope.id!r}"

    def chosen_tries_of(self, envelope: Envelope) -> int | None:
        return self.advice_of(envelope).tries or self._tries

    def tries_of(self, envelope: Envelope) -> int:
        return self.chosen_tries_of(envelope) or USUAL_TRIES

    def is_on_last_try(self, envelope: Envelope) -> bool:
        return envelope.attempts >= self.tries_of(envelope)

    def start(self, batch: list[Envelope], max_unpacked_bytes: int, now: float) -> None:
        """Decode as many of these as one call may have. The rest of them go back."""
        binding, name, starting = self._poller.binding, self._poller.name, set(batch)
        self.waiting = [each for each in self.waiting if each not in starting]
        room = min(binding.handler.max_batch_bytes, max_unpacked_bytes)
        for position, envelope in enumerate(batch):
            try:
                message = message_of(envelope, name, binding, max_unpacked_bytes)
            except Exception as error:
                why = f"its handler cannot take it: {why_undecodable(error)}"
                self.set_aside_untried(envelope, why)
                continue
            room -= message._size
            if self.running and room < 0:
                self.give_back(batch[position:])
                break
            message._accepted_at = now
            self.running[message] = envelope

    def set_aside_untried(self, envelope: Envelope, why: str) -> None:
        envelope.attempts -= 1
        envelope.last_error = as_last_error(why)
        self.failed.append(envelope)

    def give_back(self, envelopes: list[Envelope], delay: float = 0) -> None:
        """Release them, with this attempt not counted."""
        for envelope in envelopes:
            envelope.attempts -= 1
            if envelope.deaths == MOST_DEATHS:  # This worker has spared it, so the next must too.
                envelope.last_error = LAST_CHANCE
            self.released[delay].append(envelope)

    def give_a_last_chance(self, envelope: Envelope) -> None:
        """Give it back, with a note that lets its next death count."""
        self.waiting.remove(envelope)
        self.give_back([envelope])
        envelope.last_error = LAST_CHANCE
        self._poller.last_chances.append(envelope.id)

    def give_back_the_waiting(self) -> None:
        self.give_back(self.waiting)
        self.waiting = []

    def give_back_the_running(self, delay: float = 0) -> None:
        self.give_back(list(self.running.values()), delay)
        self.running.clear()

    def scatter_the_running(self, longest_delay: float, random: Callable[[], float]) -> None:
        """Give them back to return at different times, in case one breaks the destination."""
        step = longest_delay / SCATTERED_PARTS
        for envelope in self.running.values():
            self.give_back([envelope], step * (1 + int(random() * SCATTERED_PARTS)))
        self.running.clear()

    def judge(self, outcome: Outcome, refused: Container[Message], jitter: float) -> list[Message]:
        """Return those that are given up. What waits for no set time stays in `running`."""
        self.done += map(self.running.pop, outcome.sent)
        given_up = list(outcome.rejected)
        for message in outcome.failed + outcome.delayed:
            envelope = self.running[message]
            envelope.last_error = message.last_error or envelope.last_error
            # Rounding up lets messages share a request to the queue.
            asked = ceil(min(history_of(message).retry_after or 0, LONGEST_SECONDS) * 10) / 10
            if message.verdict != "failed":
                if asked:
                    self.give_back([self.running.pop(message)], asked)
                continue
            tries = self.tries_of(envelope)
            policy = self.advice_of(envelope).retry or self._poller.destination.policy
            if message in refused and self.chosen_tries_of(envelope) is None:
                tries, policy = TRIES_IF_REFUSED, self._poller.backoff
            if envelope.attempts >= tries:
                explain_giving_up([message], f"failed {envelope.attempts} attempt(s)")
                given_up.append(message)
            else:
                delay = asked or policy.delay(envelope.attempts, jitter)
                self.released[delay].append(self.running.pop(message))
        for message in given_up:
            self.running[message].last_error = message.last_error
            self.failed.append(self.running.pop(message))
        return given_up

    # Telling the queue.

    def adopt(self, original: Envelope, twin: Envelope) -> None:
        """Our own leases of it count as one attempt, but those of other workers count each."""
        twins = self.twins.setdefault(original, [])
        twins.append(twin)
        original.attempts = max(original.attempts, twin.attempts - len(twins))
        self.held[twin] = None

    def let_go(self, envelopes: list[Envelope]) -> list[Envelope]:
        """Stop holding them. Return their twins, of which the queue must hear the same."""
        twins = []
        for each in envelopes:
            self.held.pop(each, None)
        for each in envelopes if self.twins else ():
            for twin in self.twins.pop(each, ()):
                twin.attempts, twin.last_error = each.attempts, each.last_error
                twins.append(twin)
        return twins
