"""Unique jobs. Such a message has a `key`, which the queue lets only one message hold."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .._core.message import Message
from .._core.runtime.wrapper import HandlerWrapper
from ..queues import Queue
from ..queues.unique import KEEP_SECONDS, KEY_START, digest

#: A database takes a few statements for each message, and keeps all their keys locked meanwhile.
LARGEST_BATCH = 100
#: The pauses after a page of keys that had some to remove, after one that had none, and after all.
BUSY_PAUSE, QUIET_PAUSE, LAST_PAUSE = 0.01, 1.0, 60.0


def key_for(queue: Queue, job: str, unique: str) -> str:
    """Each job has keys of its own, so that "7" for one cannot make another be dropped."""
    queue._check_put_once("a unique job")
    return KEY_START + digest(queue.prefix, job, unique)


class UniqueWriter(HandlerWrapper):
    """The handler that stores unique jobs. It owns the answers that their dispatches wait for."""

    max_batch_messages = LARGEST_BATCH

    def __init__(self, queue: Queue) -> None:
        super().__init__(queue)
        self._queue = queue
        self._answers: dict[str, list[str]] = {}

    @contextmanager
    def answer_for(self, message: Message) -> Iterator[list[str]]:
        """Yield a list, which gets the id of the key's holder when the message has been written."""
        try:
            yield self._answers.setdefault(message.id, [])
        finally:
            self._answers.pop(message.id, None)

    async def send_batch(self, messages: list[Message], channel: str) -> list[Message]:
        holders = await self._queue._put_once(channel, messages)
        for message, holder in zip(messages, holders or (), strict=True):
            self._answers.get(message.id, []).append(holder)
        return []


class KeysInThisProcess:
    """Owns the keys of the jobs that are running under sync://. Any thread may use it."""

    def __init__(self) -> None:
        self._holders: dict[str, str] = {}

    @contextmanager
    def held_by(self, messages: Sequence[Message]) -> Iterator[dict[str, str]]:
        """Yield, for each message that must not run, the id of its key's holder."""
        others, taken = {}, []
        for message in messages:
            if message.key is not None:
                holder = self._holders.setdefault(message.key, message.id)
                if holder == message.id:
                    taken.append(message.key)
                else:
                    others[message.id] = holder
        try:
            yield others
        finally:
            for key in taken:
                del self._holders[key]


class KeySweeper:
    """A worker's chore, which removes the keys of jobs that are gone. It owns its place in them."""

    def __init__(self) -> None:
        self._cursor = ""

    async def __call__(self, queue: Queue, channels: Sequence[str]) -> float:
        if not queue._driver.has_put_once:
            return LAST_PAUSE
        self._cursor, removed = await queue._sweep_keys(self._cursor, KEEP_SECONDS)
        if not self._cursor:
            return LAST_PAUSE
        return BUSY_PAUSE if removed else QUIET_PAUSE
