"""A channel's messages that have not been tried yet."""

from collections import Counter, deque
from collections.abc import Iterator, MutableSequence
from itertools import islice, repeat, starmap
from operator import indexOf

from ..binding import HandlerBinding
from ..message import Message, count_within, total_size


class Buffer:
    """First in, first out."""

    def __init__(self, binding: HandlerBinding) -> None:
        self.binding = binding
        self.messages: deque[Message] = deque()
        self.bytes = 0  # of `messages`, or a little more after some were dropped
        # Messages whose put() has been given room but has not resumed. It could still be
        # cancelled, so they hold their place, and nothing from there on is sent.
        self.unclaimed: dict[Message, None] = {}

    def oldest_sendable(self) -> Message | None:
        if self.messages and self.messages[0] not in self.unclaimed:
            return self.messages[0]
        return None

    def move_batch_to(self, batch: list[Message], waiting: tuple[int, int]) -> int:
        """Return its size, which needs no adding up if it is all that the channel has `waiting`."""
        self._pick(batch)
        size = waiting[1] if len(batch) == waiting[0] else total_size(batch)
        if size > self.binding.batch_bytes:
            count = count_within(batch, self.binding.batch_bytes)
            self._put_back(batch[count:])
            del batch[count:]
            size = total_size(batch)
        self.bytes = self.bytes - size if self.messages else 0
        return size

    def withdraw(self, message: Message) -> None:
        from_the_end = indexOf(reversed(self.messages), message)  # it is near the end
        del self.unclaimed[message], self.messages[-1 - from_the_end]

    def queues(self) -> Iterator[MutableSequence[Message]]:
        """Every run of messages here, each with its oldest first."""
        yield self.messages

    def block(self, failed: list[Message]) -> None:
        """Only an ordered channel holds anything behind a failed message."""

    def unblock(self, settled: list[Message]) -> None:
        """The end of `block`, for any of these that had failed."""

    def _pick(self, batch: list[Message]) -> None:
        count = min(len(self.messages), self.binding.batch_size)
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
    """Sets a message aside while an earlier one of its key is failing, and lets other keys pass."""

    def __init__(self, binding: HandlerBinding) -> None:
        super().__init__(binding)
        self._aside: dict[str | None, deque[Message]] = {}
        self._free_keys: dict[str | None, None] = {}  # set aside, and free to go again
        self._blockers: dict[Message, str | None] = {}
        self._blocked_keys: Counter[str | None] = Counter()

    def oldest_sendable(self) -> Message | None:
        for key in self._free_keys:
            if self._aside[key]:
                return self._aside[key][0]
        return super().oldest_sendable()

    def queues(self) -> Iterator[MutableSequence[Message]]:
        yield from self._aside.values()
        yield self.messages

    def block(self, failed: list[Message]) -> None:
        for message in failed:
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
                    if key in self._aside:
                        self._free_keys[key] = None

    def _pick(self, batch: list[Message]) -> None:
        size = self.binding.batch_size
        one_per_key = self.binding.ordering == "one_per_key"
        for key in list(islice(self._free_keys, size)):
            queue = self._aside[key]
            count = min(len(queue), size - len(batch), 1 if one_per_key else size)
            batch.extend(starmap(queue.popleft, repeat((), count)))
            del self._free_keys[key]
            if queue:
                self._free_keys[key] = None  # to the back, so that keys take turns
            else:
                del self._aside[key]

        taken = {message.key for message in batch} if one_per_key else set()
        while len(batch) < size and self.messages and self.messages[0] not in self.unclaimed:
            message = self.messages[0]
            key = message.key
            if key in self._aside or key in self._blocked_keys or key in taken:
                self._aside_queue(key).append(message)
            else:
                batch.append(message)
                if one_per_key:
                    taken.add(key)
            del self.messages[0]

    def _put_back(self, excess: list[Message]) -> None:
        for message in reversed(excess):
            self._aside_queue(message.key).appendleft(message)

    def _aside_queue(self, key: str | None) -> deque[Message]:
        if key not in self._aside:
            self._aside[key] = deque()
            if key not in self._blocked_keys:
                self._free_keys[key] = None
        return self._aside[key]
