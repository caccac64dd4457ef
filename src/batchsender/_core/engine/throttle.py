"""The one way to wait for a destination that throttles. The sender and the worker both use it."""

from collections import Counter, deque
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import repeat, starmap
from math import ceil, inf
from operator import attrgetter

from ..errors import ConfigurationError
from ..message import SIZED, Message, history_of

#: The seconds of traffic that one turn lets through.
TURN_SECONDS = 0.05
#: How late a turn may be and still be made up for.
CATCH_UP_SECONDS = 0.1
#: Limits are by the second, so a shorter measurement would mislead.
WINDOW_SECONDS = 1.0
#: After this many refused turns in a row, the cause is an outage and not the rate.
BLACKOUT_TURNS = 6
LEAST_SHARE = 0.02
#: The size of an id, which stands in for a missing key.
USUAL_KEY_SIZE = 28
#: Delays are rounded up to this, so that messages with the same deadline share a batch.
DELAY_STEP_SECONDS = 0.005

#: In place of a limiter, for retries and probes. They have waited already, so every limiter
#: admits them.
NEEDS_NO_TURN = object()


class RateLimiter:
    """Paces the messages for one part of a destination that throttles, such as a shard.

    A handler makes a limiter when a part first throttles, and gives it the part's stated limits.
    The rate starts at those limits, falls to what gets through, and slowly rises again. Messages
    wait for their turns in the sender, where they hold no slot and delay no message for another
    part.

    Raises:
        ConfigurationError: A limit is not above 0.
    """

    def __init__(self, messages_per_second: float = inf, bytes_per_second: float = inf) -> None:
        if not (messages_per_second > 0 and bytes_per_second > 0):
            raise ConfigurationError("a RateLimiter's limits must be above 0")
        self._pace = _Pace(messages_per_second, bytes_per_second)

    def throttle(self, message: Message, reason: str) -> Message:
        """Mark a message that the part has throttled. That uses an attempt, and slows the rate."""
        return message._mark("throttled", reason, limiter=self)

    def admit(self, message: Message) -> bool:
        """Whether the message may be sent now. If not, it is postponed until its turn."""
        limiter = message._history.limiter if message._history else None
        # One turn is enough for every limiter, or two of them could pass it back and forth.
        # A message that was made by hand is in no sender, so nothing could give it a turn.
        if limiter is not None or not message._accepted_at:
            return True
        message._mark("postponed", None, limiter=self)
        return False

    @staticmethod
    def of(message: Message) -> "RateLimiter | None":
        """Return the limiter that gave this message its turn, if any."""
        limiter = message._history.limiter if message._history else None
        return limiter if isinstance(limiter, RateLimiter) else None


class _Pace:
    """Owns a limiter's current rate: a token bucket whose refill adapts to the throttling.

    A *cost* is the time that some messages take at the stated limits. The *share* is the part of
    the stated limits that is in use.
    """

    def __init__(self, messages_per_second: float, bytes_per_second: float) -> None:
        self._messages_per_second = messages_per_second
        self._bytes_per_second = bytes_per_second
        self.start_afresh()

    def start_afresh(self) -> None:
        self.free_at = -inf
        self._share = 1.0
        self._throttled_share = 1.0
        self._refused_turns = 0  # In a row, of which nothing got through.
        self._calm_windows = 0
        self._start_window(-inf)

    def _start_window(self, now: float) -> None:
        self._window_start = now
        self._accepted = 0.0
        self._was_throttled = False

    def cost(self, count: int, size: int) -> float:
        return max(count / self._messages_per_second, size / self._bytes_per_second)

    def allowance(self, now: float) -> float:
        """The cost that a turn may have. After a refused turn it is only enough for a probe."""
        if self._refused_turns:
            return TURN_SECONDS * self._share / 4.0 ** min(self._refused_turns, 3)
        return (TURN_SECONDS + min(now - self.free_at, CATCH_UP_SECONDS)) * self._share

    def spend(self, cost: float, now: float) -> None:
        # A large message at a small share must not hold the others back long after the trouble.
        seconds = min(cost / self._share, max(cost, 2 * WINDOW_SECONDS))
        self.free_at = max(self.free_at, now - CATCH_UP_SECONDS) + seconds
        if self._refused_turns:
            self._pause(now)

    def _pause(self, now: float) -> None:
        pause = TURN_SECONDS * 2 ** min(self._refused_turns // 2, 3)
        # Pauses end on a grid, so that the probes of many shards share a request.
        self.free_at = max(self.free_at, round(now / pause + 1) * pause)

    def record_overrun(self, now: float) -> None:
        """Messages that had no turn were throttled. The second after that is no fair measure."""
        self.free_at = max(self.free_at, now + TURN_SECONDS)
        self._start_window(now + WINDOW_SECONDS)

    def record_turn(self, cost: float, throttled: float, now: float) -> None:
        """`throttled` is the fraction of the turn that did not get through."""
        if now > self._window_start:
            self._was_throttled |= throttled > 0
            self._accepted += cost * (1 - throttled)
        if throttled == 1:
            self._refused_turns += 1
            self._pause(now)
            return
        if self._refused_turns > BLACKOUT_TURNS:
            self._start_window(now)
        self._refused_turns = 0
        if (seconds := now - self._window_start) >= WINDOW_SECONDS:
            self._adjust(self._accepted / seconds)
            self._start_window(now)

    def _adjust(self, got_through: float) -> None:
        if self._was_throttled:
            self._calm_windows = 0
            self._throttled_share = self._share
            self._share = max(min(got_through, self._share), self._share / 4, LEAST_SHARE)
        elif got_through > self._share / 2:  # It grows only while it is what holds traffic back.
            self._calm_windows += 1
            growth = min(0.01 * 2.0 ** min(self._calm_windows - 1, 8), 1)
            # Our own pauses made the cut too deep, so half of it is taken back at once.
            self._share = max(self._share * (1 + growth), (self._share + self._throttled_share) / 2)


#: For each limiter that gave a turn to one call: how many messages it let through, and their cost.
Turns = dict[RateLimiter, tuple[int, float]]


class ThrottleQueues:
    """Owns the messages that a handler has delayed: until a deadline, or until a limiter's turn."""

    def __init__(self, ordered: bool = False) -> None:
        self._ordered = ordered
        self._by_limiter: dict[RateLimiter, deque[Message]] = {}
        self._by_deadline: dict[float, deque[Message]] = {}
        self._deadlines: list[float] = []  # A heap.

    def __bool__(self) -> bool:
        return bool(self._by_limiter or self._by_deadline)

    def queues(self) -> Iterator[deque[Message]]:
        yield from self._by_deadline.values()
        yield from self._by_limiter.values()

    def due_at(self) -> float:
        turn_at = min((limiter._pace.free_at for limiter in self._by_limiter), default=inf)
        return min(turn_at, self._deadlines[0]) if self._deadlines else turn_at

    def hold(self, messages: list[Message], now: float, made_progress: bool) -> None:
        """Queue the messages of one call by their marks.

        Those that were throttled have had their turn, so they keep their place at the front.
        """
        # A handler that postpones everything with no delay must not be called in a tight loop.
        least_delay = 0 if made_progress else TURN_SECONDS
        place = attrgetter("key") if self._ordered else id
        at_the_front = set(map(place, throttled_among(messages)))
        for message in reversed(messages):
            if place(message) in at_the_front:
                self._queue_for(message, now, least_delay).appendleft(message)
        for message in messages:
            if place(message) not in at_the_front:
                self._queue_for(message, now, least_delay).append(message)

    def _queue_for(self, message: Message, now: float, least_delay: float) -> deque[Message]:
        if (limiter := RateLimiter.of(message)) is not None:
            if limiter not in self._by_limiter:
                self._by_limiter[limiter] = deque()
            return self._by_limiter[limiter]
        deadline = now
        if delay := history_of(message).retry_after or least_delay:
            deadline = ceil((now + delay) / DELAY_STEP_SECONDS) * DELAY_STEP_SECONDS
        if deadline not in self._by_deadline:
            self._by_deadline[deadline] = deque()
            heappush(self._deadlines, deadline)
        return self._by_deadline[deadline]

    def pop_followers(self, unsent: list[Message]) -> list[Message]:
        """On an ordered channel: the rest of each key whose first messages a call took in vain."""
        keys = {message.key for message in unsent}
        followers = []
        for queue in self.queues():
            while queue and queue[0].key in keys:
                followers.append(queue.popleft())
        return followers

    def move_batch_to(
        self, batch: list[Message], most_messages: int, most_bytes: int, now: float
    ) -> Turns:
        """Fill one batch from every queue that is due."""
        while self._deadlines and self._deadlines[0] <= now:
            queue = self._by_deadline[self._deadlines[0]]
            most_bytes -= _move(queue, batch, most_messages, most_bytes, None, inf)[1]
            if queue:
                return {}
            del self._by_deadline[heappop(self._deadlines)]

        turns: Turns = {}
        for limiter in [each for each in self._by_limiter if each._pace.free_at <= now]:
            queue, pace = self._by_limiter[limiter], limiter._pace
            count, size, cost = _move(
                queue, batch, most_messages, most_bytes, pace, pace.allowance(now)
            )
            most_bytes -= size
            if count or not queue:
                del self._by_limiter[limiter]
                if queue:
                    self._by_limiter[limiter] = queue  # To the back, so that limiters take turns.
            if count:
                pace.spend(cost, now)
                turns[limiter] = count, cost
        return turns

    def forget_slow_rates(self) -> None:
        """For a close, which has no time to let a rate creep up again."""
        for limiter in self._by_limiter:
            limiter._pace.start_afresh()


def _move(
    queue: deque[Message],
    batch: list[Message],
    most_messages: int,
    room_bytes: int,
    pace: _Pace | None,
    allowance: float,
) -> tuple[int, int, float]:
    """Move as many messages as fit, and return their count, size and cost."""
    count = size = record_bytes = 0
    cost = 0.0
    for message in queue:
        taken = len(batch) + count
        is_too_much = taken >= most_messages or size + message._size > room_bytes
        if cost >= allowance or (is_too_much and taken):
            break
        count += 1
        size += message._size
        if pace is not None:
            payload = message.payload
            record_bytes += len(payload) if isinstance(payload, SIZED) else message._size
            record_bytes += len(message.key) if message.key else USUAL_KEY_SIZE
            cost = pace.cost(count, record_bytes)
    batch.extend(starmap(queue.popleft, repeat((), count)))
    return count, size, cost


def throttled_among(delayed: list[Message]) -> list[Message]:
    return [message for message in delayed if message.verdict == "throttled"]


def record_feedback(turns: Turns, delayed: list[Message], now: float) -> None:
    """Tell each limiter how its turn went."""
    counts = Counter(map(RateLimiter.of, throttled_among(delayed)))
    for limiter, (count, cost) in turns.items():
        limiter._pace.record_turn(cost, min(1, counts.pop(limiter, 0) / count), now)
    for limiter in filter(None, counts):
        limiter._pace.record_overrun(now)
