"""What a service must do to be a queue. `Queue` checks arguments, bounds time and words errors."""

from abc import ABC, abstractmethod
from copy import copy
from typing import Literal, NamedTuple, Self

import msgspec

from .._core.handler import NO_LIMIT
from .._core.settings import MIB
from .envelope import Envelope
from .errors import Unsupported

#: Where a message is: waiting for a worker, leased to one, or set aside.
State = Literal["pending", "in_progress", "failed"]


class Length(msgspec.Struct, frozen=True):
    """How many messages one channel of a queue holds, in each state."""

    #: Messages that wait for a worker, the delayed ones included.
    pending: int
    #: Leased messages. It is None if the service hides them, and they may then count as pending.
    in_progress: int | None
    #: Messages that are set aside.
    failed: int


class Refusal(NamedTuple):
    """An envelope that `Driver.put` did not store, and the reason."""

    envelope: Envelope
    reason: str
    #: True if the message is at fault, so that no retry can help.
    is_final: bool = False


class MarkChange(NamedTuple):
    """A compare-and-set of one mark. `old` is None for a mark that was never set."""

    name: str
    old: str | None
    new: str


class Sweep(NamedTuple):
    """The result of one call of `Driver.sweep_keys`."""

    #: Where the next page of keys begins. It is empty after the last page.
    cursor: str
    #: How many keys the call removed.
    removed: int


class Driver(ABC):
    """The base class for the code that makes one kind of service a queue.

    `open_queue` makes a driver as `cls(url, **options)`. The constructor checks its arguments, and
    does no I/O.

    A driver connects when it is first used, and again after any failure. It creates a channel that
    is missing. It never retries. One event loop uses it, from many tasks, and any call may be
    cancelled. It raises `Unsupported` for what its service cannot do safely, and lets other errors
    pass.

    `extend`, `acknowledge`, `release` and `set_aside` take envelopes that `lease` returned. If a
    lease has since passed to another worker, all but `acknowledge` change nothing. Calling any of
    the four again after an error loses nothing.

    A driver also stores marks: short named values that every worker of the queue can read.
    """

    #: The most messages in any one call.
    max_batch_messages = 1000
    #: The most bytes of bodies in one call.
    max_batch_bytes = 16 * MIB
    #: The size limit for `pack(envelope)`, with the longest possible `last_error`.
    max_envelope_bytes = NO_LIMIT
    #: Whether the service can lease messages by priority.
    has_priority = True
    #: False where `length` can lag behind what has just happened.
    has_exact_length = True
    #: Whether the driver works on trio, as well as on asyncio.
    runs_on_trio = False
    #: Whether `publish` can write in the caller's transaction. Only the SQL driver can.
    has_outbox = False
    #: The SQLite file that holds the queue, if one does.
    sqlite_file: str | None = None
    #: The longest pause between two looks at a channel that is empty.
    poll_seconds = 0.1
    #: The pause between two calls of `glance`, for a driver that has it.
    glance_seconds: float | None = None
    #: For a driver with no `glance`: the most polls in a second, over all idle channels.
    polls_per_second = 100.0
    #: Text that no error may show. The URL's password is known without this.
    secrets: tuple[str, ...] = ()

    def for_a_loop(self) -> Self:
        """Return a copy of the driver for one event loop. Only such copies ever connect."""
        return copy(self)

    def check_channel(self, channel: str) -> None:
        """Raise `InvalidMessage`, stating the rule, if the service does not allow this name."""
        return

    def check(self, envelope: Envelope) -> None:
        """Raise `InvalidMessage` if the service could never take this. It runs in `enqueue`."""
        return

    @abstractmethod
    async def put(self, channel: str, envelopes: list[Envelope], *, failed: bool) -> list[Refusal]:
        """Store the envelopes durably, as pending or as failed. Return those not stored."""

    # Consuming.

    @abstractmethod
    async def lease(self, channel: str, count: int, seconds: float) -> list[Envelope]:
        """Lease up to `count` due messages for `seconds`: by priority, then oldest first.

        Do not wait for messages. Take no more once their bodies have reached `max_batch_bytes`.

        Give each envelope a `receipt`, and add one to its `attempts`. That count must survive the
        death of this process. Record earlier leases that were never settled with
        `Envelope.record_deaths`.

        If the service cannot hold a message back until its `due_at`, return it anyway: `Queue`
        releases it again.
        """

    #: Whether the driver implements `lease_in_order`.
    keeps_order = False

    async def lease_in_order(
        self, channel: str, count: int, seconds: float, per_key: int
    ) -> list[Envelope] | None:
        """Like `lease`, but take only the first `per_key` messages of each key, in their order.

        Messages with no key count as one key. Skip a key that has a message in another lease, or
        whose first message was released and is not due yet. A message that comes back keeps its old
        place in its key.

        Return None if nothing is found yet, and another call should look further.
        """
        raise NotImplementedError

    async def glance(self, channels: list[str]) -> list[str]:
        """Return the channels that may have a message due, far more cheaply than by leasing.

        A worker asks about all of its idle channels at once, and there may be thousands. A delay or
        a lease that has ended makes a message due.
        """
        raise NotImplementedError

    @abstractmethod
    async def extend(
        self, channel: str, envelopes: list[Envelope], seconds: float
    ) -> list[Envelope] | None:
        """Make the envelopes' leases end no sooner than `seconds` from now.

        Return those whose lease is lost, or None if the service does not say.
        """

    @abstractmethod
    async def acknowledge(self, channel: str, envelopes: list[Envelope]) -> None:
        """Remove the messages for good. If possible, do so even after their lease is lost."""

    @abstractmethod
    async def release(self, channel: str, envelopes: list[Envelope], delay: float) -> None:
        """Make the messages pending after `delay`. Store their `attempts` and `last_error`."""

    @abstractmethod
    async def set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        """Make the messages failed. Store their `attempts`, `last_error` and `failed_at`."""

    # Groups, which only a service with transactions can keep.

    #: Whether the driver implements `join` and `forget`, which groups of jobs need.
    has_groups = False

    async def join(self, group: str, member: int, size: int, result: bytes) -> list[bytes] | None:
        """Record, atomically, that this member of a group is done. A repeat changes nothing.

        If all `size` members are then done, return their results in the members' order.
        """
        raise NotImplementedError

    async def forget(self, group: str) -> None:
        """Delete what `join` has recorded for the group."""
        raise NotImplementedError

    # Unique and recurring jobs, which need transactions too.

    #: Whether the driver implements `put_once`, which unique and recurring jobs need.
    has_put_once = False

    async def put_once(
        self, channel: str, envelopes: list[Envelope], change: MarkChange | None
    ) -> list[str] | None:
        """Store the envelopes as pending, except those whose `key` is held, in one atomic step.

        The last message stored under a key holds that key, in any channel, while the message is in
        progress, or is pending and has not expired. A repeat of that very message is never stored.

        Return each envelope's id, or the id of the message that holds its key. With `change`, also
        change that mark. If the mark does not have the old value, do nothing and return None.
        """
        raise NotImplementedError

    async def sweep_keys(self, cursor: str, age: float) -> Sweep:
        """Remove the unused keys in one page of the keys that `put_once` has stored.

        A key is unused if its message is gone, and was stored at least `age` seconds ago. The first
        page's cursor is empty. This only saves space: such keys are free already.
        """
        raise NotImplementedError

    # Looking after it.

    async def exists(self) -> bool:
        """Return False if a file, folder or table that the queue needs is missing. Create none."""
        return True

    @abstractmethod
    async def channels(self) -> list[str]:
        """List every channel that holds messages, and perhaps empty ones.

        Never list a queue that belongs to another program.
        """

    @abstractmethod
    async def length(self, channel: str) -> Length:
        """Count the channel's messages in each state."""
        ...

    async def waiting_since(self, channel: str) -> float | None:
        """The Unix time at which the next message to be leased was stored, or became due.

        None if none is due. It must stay cheap under a large backlog, and change nothing.
        """
        raise Unsupported("this queue cannot tell how long its messages have waited")

    @abstractmethod
    async def peek(self, channel: str, state: State, start: int, stop: int) -> list[Envelope]:
        """Return the messages in `state` from `start` up to `stop`, in order. Change nothing."""

    async def find(self, channel: str, state: State, id: str) -> Envelope | None:
        """Return the message with this id, as `peek` would. Override it to be faster."""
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
        """Store a short value of letters and digits, for every worker to read.

        `name` is valid as the name of a channel.
        """

    @abstractmethod
    async def get_mark(self, name: str) -> str | None:
        """Return the mark's value, or None.

        The driver may miss a value that was set before it first asked for this mark.
        """

    async def has_mark(self, name: str) -> bool:
        """Return whether the mark is in use. Override it if `get_mark` can miss a value."""
        return await self.get_mark(name) is not None

    async def migrate(self) -> None:
        """Create what the service needs, unless it is there."""
        return

    def ddl(self) -> str | None:
        """The SQL that `migrate` runs, for a service that has tables."""
        return None

    def drop_connections(self) -> None:
        """Make the next call use a new connection, because a call has timed out. Do not block.

        After a failover or at a NAT, the other connections that are open may be silent too.
        """
        return

    async def aclose(self) -> None:
        """Close the driver's connections."""
        return
