"""The disk spool, which keeps each accepted message in a SQLite file until it is confirmed.

Only a sender that is given a spool imports this. `SpoolState` puts subclasses in place of the
engine's admission, put waiters and completions. The scheduler and the runtime do not know of it.

**The journal.** No caller and no event loop touches the file. They add each change to the
`Journal`, a list in memory, under the sender's lock. An `enqueue` then returns at once, and a `put`
waits until its message is committed.

**The writer thread.** The `Writer` works in cycles. It takes the journal under the lock, does the
I/O without the lock, and then applies the results under the lock. Puts that wait together share one
commit (group commit). A change that cannot be written is retried in the next cycle. Until that
succeeds, new messages are refused.

**The backlog.** A new message enters its channel's `Backlog`. If memory has room and nothing older
is waiting, the `Pager` moves it on to the channel's buffer at once, so it may be sent before it is
written. Otherwise it is evicted from memory once it is written, and read back when there is room.
A channel's `pending` includes its rows on disk, so the counts and `flush` work as without a spool.

**Holders and owners.** Several processes may share a file. Each row belongs to a *holder*, which
stands for one sender's messages of one channel. Each holder belongs to an *owner*, which is a
sender. An owner counts as alive while it holds a lock on a file of its own, and the kernel releases
that lock when the process dies. Another sender then takes over by changing the owner of each
holder, which is one row however many messages it has.

**The write order.** Each cycle does these steps in this order:

1. It skips the messages that were confirmed before they were written. They never reach the file.
2. It deletes the rows of the other confirmed messages. This comes first because it makes room.
3. It inserts new messages in the order of their acceptance, even if the deletion failed. So the
   commit of a `put` also covers every earlier `enqueue`.
4. It records attempts and errors. This follows the insert because it needs the rows.
5. It reads rows for the channels that have room, leaving out any that it could not delete.
6. It takes over the messages of dead senders, about once a second.

A row is deleted only after its message is confirmed, or its `put` is withdrawn. So a crash can
repeat a message, but cannot lose one that was committed.

**Repairs.** After each insert, and about once a second, the writer checks that its files are still
at their paths. If one is not, or if SQLite reports damage, `Repair` copies the rows to a new file,
writes again what only memory has, and renumbers the messages. The cycle then starts over.

Under the sender's lock: `state`, `admission`, `put_waiters`, `completion`, `pager`, `backlog` and
`journal`. On the writer thread: `cycle`, `pending_changes`, `store`, `repair` and `salvage`, which
reads damaged files through `pages` and `write_ahead_log`. `writer` joins the two sides. The SQLite
queue driver shares `database`, `faults`, `files`, `room`, `shrinking`, `schema` and `owners`.
"""
