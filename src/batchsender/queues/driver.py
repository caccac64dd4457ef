"""What a service must do to be a queue. `Queue` checks arguments, bounds time and words errors."""

from abc import ABC, abstractmethod
from copy import copy
from typing import Literal, NamedTuple, Self

import msgspec

from .._core.handler import NO_LIMIT
from .._core.settings import MIB
from .envelope import Envelope
from .errors import Unsupported

State = Literal["pending", "in_progress", "failed"]


class Length(msgspec.Struct, frozen=True):
    """`pending` includes the delayed. Where the service hides `in_progress`, that is None, and
    those messages may count as pending.
    """

    pending: int
    in_progress: int | None
    failed: int


class Refusal(NamedTuple):
    envelope: Envelope
    reason: str
    is_final: bool = False  # the message is at fault, and no retry can help


class MarkChange(NamedTuple):
    """A compare-and-set of one mark. `old` is None for a mark that was never set."""

    name: str
    old: str | None
    new: str


class Sweep(NamedTuple):
    #: Where the next page of keys begins. It is empty after the last.
    cursor: str
    removed: int


class Driver(ABC):
    """Made as `cls(url, **options)`, which checks them and does no I/O.

    It connects when first used and again after any failure, makes a channel that is missing, and
    never retries. One event loop uses it, from many tasks. Any call may be cancelled. It raises
    Unsupported for what its service cannot do safely, and lets other errors pass.
    """

    max_batch_messages = 1000  # in any one call
    max_batch_bytes = 16 * MIB
    #: Of `pack(envelope)` with its longest `last_error`.
    max_envelope_bytes = NO_LIMIT
    has_priority = True
    #: False where `length` can lag behind what has just happened.
    has_exact_length = True
    runs_on_trio = False
    #: Whether `publish` can write in the caller's transaction. Only the SQL driver can.
    has_outbox = False
    #: The SQLite file that holds the queue, if one does.
    sqlite_file: str | None = None
    #: The longest pause between two looks at a channel that is empty.
    poll_seconds = 0.1
    #: The pause between two calls of `glance`, for a driver that has it.
    glance_seconds: float | None = None
    #: For one that has not, the most polls of idle channels in a second, over all of them.
    polls_per_second = 100.0
    #: Text that no error may show. The URL's password is known without this.
    secrets: tuple[str, ...] = ()

    def for_a_loop(self) -> Self:
        """A driver of the same queue for one event loop. This one is never used itself."""
        return copy(self)

    def check_channel(self, channel: str) -> None:
        """Raise InvalidMessage, with the rule, for a name that the service does not allow."""
        return

    def check(self, envelope: Envelope) -> None:
        """Raise InvalidMessage for one that the service could never take. Runs in `enqueue`."""
        return

    @abstractmethod
    async def put(self, channel: str, envelopes: list[Envelope], *, failed: bool) -> list[Refusal]:
        """Store them durably, as pending or as failed. Return those that are not stored."""

    # Consuming.

    @abstractmethod
    async def lease(self, channel: str, count: int, seconds: float) -> list[Envelope]:
        """Take up to `count` that are due: by priority, then oldest first. Do not wait for any.

        Each has a `receipt`, and one more in `attempts`, which must survive this process's death.
        Leases that were never settled count in its `deaths`; see `Envelope.record_deaths`. If the
        service cannot hold a message back until its `due_at`, return it: `Queue` releases it again.
        Take no more once their bodies have reached `max_batch_bytes`.
        """

    #: Whether it has `lease_in_order`.
    keeps_order = False

    async def lease_in_order(
        self, channel: str, count: int, seconds: float, per_key: int
    ) -> list[Envelope] | None:
        """As `lease`, but only the first `per_key` of a key, in their order. No key is one key.

        It takes none of a key that has a message in another lease, or whose first message was
        released and is not due yet. A message that comes back has its old place in its key.
        None means that it has found none yet, and is to be called again to look further.
        """
        raise NotImplementedError

    async def glance(self, channels: list[str]) -> list[str]:
        """Those of them that may have a message due, for far less than a lease of each.

        A worker asks about all of its idle channels at once, and there may be thousands. A delay
        or a lease that has ended makes a message due.
        """
        raise NotImplementedError

    # The next four take envelopes that `lease` returned. Where a lease has since passed to someone
    # else, all but `acknowledge` change nothing. Called again after an error, they lose nothing.

    @abstractmethod
    async def extend(
        self, channel: str, envelopes: list[Envelope], seconds: float
    ) -> list[Envelope] | None:
        """Make their leases end no sooner than `seconds` from now.

        Return those whose lease is lost, or None if the service does not say.
        """

    @abstractmethod
    async def acknowledge(self, channel: str, envelopes: list[Envelope]) -> None:
        """Remove them for good. The work is done, so do it after a lost lease too, if possible."""

    @abstractmethod
    async def release(self, channel: str, envelopes: list[Envelope], delay: float) -> None:
        """Make them pending after `delay`, with the `attempts` and `last_error` they now have."""

    @abstractmethod
    async def set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        """Make them failed, with the `attempts`, `last_error` and `failed_at` they now have."""

    # Groups, which only a service with transactions can keep.

    has_groups = False

    async def join(self, group: str, member: int, size: int, result: bytes) -> list[bytes] | None:
        """Record, atomically, that this member is done; a second time changes nothing.

        If all `size` are then done, return their results in the members' order.
        """
        raise NotImplementedError

    async def forget(self, group: str) -> None:
        raise NotImplementedError

    # Unique and recurring jobs, which need transactions too.

    has_put_once = False

    async def put_once(
        self, channel: str, envelopes: list[Envelope], change: MarkChange | None
    ) -> list[str] | None:
        """Store them as pending, except those whose `key` is held. All of it is one atomic step.

        The last message stored under a key holds it, in any channel, while that is in progress, or
        is pending and has not expired. A repeat of that very message is never stored.

        Return each one's id, or the id of the holder of its key. With `change`, also change that
        mark; if it does not have the old value, do nothing and return None.
        """
        raise NotImplementedError

    async def sweep_keys(self, cursor: str, age: float) -> Sweep:
        """Of one page of keys, remove those whose message is gone and was stored `age` ago or more.

        The first page's cursor is empty. This only saves space: such keys are free already.
        """
        raise NotImplementedError

    # Looking after it.

    async def exists(self) -> bool:
        """False if the queue needs a file, a folder or tables that are not there. It makes none."""
        return True

    @abstractmethod
    async def channels(self) -> list[str]:
        """All that hold messages, and perhaps some that do not. Never another program's."""

    @abstractmethod
    async def length(self, channel: str) -> Length: ...

    async def waiting_since(self, channel: str) -> float | None:
        """The Unix time at which the next message to be leased was stored, or became due.

        None if none is due. It must stay cheap under a large backlog, and change nothing.
        """
        raise Unsupported("this queue cannot tell how long its messages have waited")

    @abstractmethod
    async def peek(self, channel: str, state: State, start: int, stop: int) -> list[Envelope]:
        """That slice of the messages in that state, in order. It changes nothing."""

    async def find(self, channel: str, state: State, id: str) -> Envelope | None:
        """The message of that id, as `peek` would give it. Override it if there is a faster way."""
        start = 0
        while page := await self.peek(channel, state, start, start + self.max_batch_messages):
            for each in page:
                if each.id == id:
                    return each
            start += len(page)
        return None

    async def delete(self, channel: str, state: State, id: str) -> int:
        """Delete every copy of that id in that state, which is never "in_progress". Count them."""
        raise Unsupported("this queue cannot delete one message; use purge for all that failed")

    @abstractmethod
    async def retry(self, channel: str, ids: list[str] | None, limit: int) -> list[str]:
        """Make up to `limit` failed messages pending, oldest first, and return their ids.

        They get 0 attempts and no `due_at` or `expires_at`, and keep their `last_error`.
        """

    @abstractmethod
    async def purge_failed(self, channel: str, limit: int) -> int:
        """Delete up to `limit` failed messages, or all if that is quick. Return the number."""

    @abstractmethod
    async def set_mark(self, name: str, value: str) -> None:
        """Leave a few letters and digits for every worker. `name` is valid as a channel's."""

    @abstractmethod
    async def get_mark(self, name: str) -> str | None:
        """At the least, what was set since this driver first asked."""

    async def migrate(self) -> None:
        """Create what the service needs, unless it is there."""
        return

    def ddl(self) -> str | None:
        """The SQL that `migrate` runs, for a service that has tables."""
        return None

    def drop_connections(self) -> None:
        """A call got no answer in time. Have the next use a new connection. It must not wait.

        After a failover or at a NAT, the other connections that are open may be silent too.
        """
        return

    async def aclose(self) -> None:
        return
