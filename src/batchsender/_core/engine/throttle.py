"""A channel's postponed messages, each waiting its turn at a pace."""

from collections import Counter, deque
from itertools import repeat, starmap
from math import inf
from operator import attrgetter

from ..binding import HandlerBinding
from ..message import Message, history_of
from ..rate_limiter import AT_ONCE, RateLimiter

USUAL_KEY_SIZE = 28  # of an id, which stands in for a missing key

Turns = dict[
    RateLimiter, tuple[int, float]
]  # how many messages each pace let through, and their cost


class ThrottleQueues:
    def __init__(self, binding: HandlerBinding) -> None:
        self._binding = binding
        self.queues: dict[RateLimiter, deque[Message]] = {}

    def due_at(self) -> float:
        return min((pace.free_at for pace in self.queues), default=inf)

    def hold(self, messages: list[Message]) -> None:
        """Those that were throttled have had their turn, and keep their place at the front."""
        place = attrgetter("key") if self._binding.ordered else id
        at_the_front = set(map(place, throttled_among(messages)))
        for message in reversed(messages):
            if place(message) in at_the_front:
                self._queue_of(message).appendleft(message)
        for message in messages:
            if place(message) not in at_the_front:
                self._queue_of(message).append(message)

    def pop_followers(self, unsent: list[Message]) -> list[Message]:
        """On an ordered channel: the rest of each key whose first messages a turn took."""
        keys, followers = {message.key for message in unsent}, []
        for queue in self.queues.values():
            while queue and queue[0].key in keys:
                followers.append(queue.popleft())
        return followers

    def _queue_of(self, message: Message) -> deque[Message]:
        pace = history_of(message).pace or AT_ONCE
        if pace not in self.queues:
            self.queues[pace] = deque()
        return self.queues[pace]

    def move_batch_to(self, batch: list[Message], now: float) -> Turns:
        """One batch takes from every gate that is open."""
        turns, size = {}, 0
        for pace, queue in [item for item in self.queues.items() if item[0].free_at <= now]:
            count, taken_size, cost = self._measure_turn(pace, queue, len(batch), size, now)
            batch.extend(starmap(queue.popleft, repeat((), count)))
            size += taken_size
            if count or not queue:
                del self.queues[pace]
                if queue:
                    self.queues[pace] = queue  # to the back, so that gates take turns
            if count and pace is not AT_ONCE:
                pace.spend(cost, now)
                turns[pace] = count, cost
        return turns

    def _measure_turn(
        self,
        pace: RateLimiter,
        queue: deque[Message],
        batch_count: int,
        batch_size: int,
        now: float,
    ) -> tuple[int, int, float]:
        allowance, binding = pace.allowance(now), self._binding
        count = size = key_size = 0
        cost = 0.0
        for message in queue:
            is_too_much = (
                batch_count + count >= binding.batch_size
                or batch_size + size + message._size > binding.batch_bytes
            )
            if cost >= allowance or (is_too_much and batch_count + count):
                break
            count, size = count + 1, size + message._size
            key_size += len(message.key) if message.key else USUAL_KEY_SIZE
            cost = pace.cost(count, size + key_size)
        return count, size, cost


def throttled_among(postponed: list[Message]) -> list[Message]:
    return [message for message in postponed if history_of(message).verdict == "throttled"]


def teach(turns: Turns, throttled: list[Message], now: float) -> None:
    """Tell each pace how its turn went."""
    counts = Counter(history_of(message).pace for message in throttled)
    for pace, (count, cost) in turns.items():
        pace.learn(cost, min(1, counts.pop(pace, 0) / count), now)
    for unpaced in filter(None, counts):
        unpaced.overrun(now)
