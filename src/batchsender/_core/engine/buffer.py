"""A channel's messages that wait for their first attempt."""

from collections import Counter, deque
from collections.abc import Iterator, MutableSequence
from itertools import islice, repeat, starmap
from operator import indexOf

from ..message import Message, count_within, total_size


class Buffer:
    """Owns a first-in, first-out queue of messages. Admission adds, and the channel takes."""

    def __init__(self) -> None:
        self.messages: deque[Message] = deque()
        #: The size of `messages`, or a little more after some were dropped.
        self.bytes = 0
        #: Messages whose `put` has been granted room but has not resumed. It could still be
        #: cancelled, so they hold their place, and nothing from there on is sent.
        self.unclaimed: dict[Message, None] = {}

    def oldest_sendable(self) -> Message | None:
        if self.messages and self.messages[0] not in self.unclaimed:
            return self.messages[0]
        return None

    def move_batch_to(
        self, batch: list[Message], most_messages: int, most_bytes: int, waiting: tuple[int, int]
    ) -> int:
        """Return the batch's size.

        `waiting` is the count and the size of all that the channel has and that is not in flight.
        If the batch is all of that, its size needs no adding up.
        """
        self._pick(batch, most_messages)
        size = waiting[1] if len(batch) == waiting[0] else total_size(batch)
        if size > most_bytes:
            count = count_within(batch, most_bytes)
            self._put_back(batch[count:])
            del batch[count:]
            size = total_size(batch)
        self.bytes = self.bytes - size if self.messages else 0
        return size

    def move_probe_to(self, batch: list[Message]) -> None:
        """Take the newest message. The oldest may be the start of a long run of bad ones."""
        if self.unclaimed:
            self._pick(batch, 1)
        else:
            batch.append(self.messages[-1])
            self.messages.pop()
        self.bytes -= total_size(batch)

    def withdraw(self, message: Message) -> None:
        """Remove the message of a `put` that was cancelled. It is near the end."""
        from_the_end = indexOf(reversed(self.messages), message)
        del self.unclaimed[message], self.messages[-1 - from_the_end]

    def queues(self) -> Iterator[MutableSequence[Message]]:
        """Every run of messages here, each with its oldest first."""
        yield self.messages

    def holds_everything_back(self) -> bool:
        """Whether it has messages, and each of them waits behind an unsent one of its key."""
        return False

    def block(self, unsent: list[Message]) -> None:
        """Only an ordered channel holds anything back behind an unsent message."""

    def unblock(self, settled: list[Message]) -> None:
        """Undo `block` for any of these that it applied to."""

    def _pick(self, batch: list[Message], most: int) -> None:
        count = min(len(self.messages), most)
        if self.unclaimed:
            for position, message in enumerate(islice(self.messages, count)):
                if message in self.unclaimed:
                    count = position
                    break
        if count == len(self.messages):
            batch += self.messages
            self.messages.clear()
        else:
            batch.extend(starmap(self.messages.popleft, repeat((), count)))

    def _put_back(self, excess: list[Message]) -> None:
        self.messages.extendleft(reversed(excess))


class OrderedBuffer(Buffer):
    """Also owns a queue for each key that has an unsent message ahead. Other keys pass it."""

    def __init__(self, one_per_key: bool) -> None:
        super().__init__()
        self._one_per_key = one_per_key
        self._held: dict[str | None, deque[Message]] = {}
        #: The keys in `_held` that are free to go again.
        self._free_keys: dict[str | None, None] = {}
        #: The unsent messages that wait elsewhere, each with its key, which a handler could change.
        self._blockers: dict[Message, str | None] = {}
        self._blocked_keys: Counter[str | None] = Counter()

    def oldest_sendable(self) -> Message | None:
        for key in self._free_keys:
            if self._held[key]:
                return self._held[key][0]
        return super().oldest_sendable()

    def move_probe_to(self, batch: list[Message]) -> None:
        self._pick(batch, 1)
        self.bytes -= total_size(batch)

    def queues(self) -> Iterator[MutableSequence[Message]]:
        yield from self._held.values()
        yield self.messages

    def holds_everything_back(self) -> bool:
        return bool(self._held) and not self._free_keys and not self.messages

    def block(self, unsent: list[Message]) -> None:
        for message in unsent:
            if message not in self._blockers:
                self._blockers[message] = message.key
                self._blocked_keys[message.key] += 1
                self._free_keys.pop(message.key, None)

    def unblock(self, settled: list[Message]) -> None:
        for message in settled if self._blockers else ():
            if message in self._blockers:
                key = self._blockers.pop(message)
                self._blocked_keys[key] -= 1
                if not self._blocked_keys[key]:
                    del self._blocked_keys[key]
                    if key in self._held:
                        self._free_keys[key] = None

    def requeue(self, messages: list[Message]) -> None:
        """Take back the later part of a failed batch, ahead of the rest of each key."""
        self._put_back(messages)
        self.bytes += total_size(messages)
        self.unblock(messages)

    def _pick(self, batch: list[Message], most: int) -> None:
        for key in list(islice(self._free_keys, most)):
            queue = self._held[key]
            count = min(len(queue), most - len(batch), 1 if self._one_per_key else most)
            batch.extend(starmap(queue.popleft, repeat((), count)))
            del self._free_keys[key]
            if queue:
                self._free_keys[key] = None  # To the back, so that keys take turns.
            else:
                del self._held[key]

        taken = {message.key for message in batch} if self._one_per_key else set()
        while len(batch) < most and self.messages and self.messages[0] not in self.unclaimed:
            message = self.messages[0]
            key = message.key
            if key in self._held or key in self._blocked_keys or key in taken:
                self._queue_of(key).append(message)
            else:
                batch.append(message)
                if self._one_per_key:
                    taken.add(key)
            del self.messages[0]

    def _put_back(self, excess: list[Message]) -> None:
        for message in reversed(excess):
            self._queue_of(message.key).appendleft(message)

    def _queue_of(self, key: str | None) -> deque[Message]:
        if key not in self._held:
            self._held[key] = deque()
            if key not in self._blocked_keys:
                self._free_keys[key] = None
        return self._held[key]
