"""The headers that `batchsender.queues.delivery` makes. A handler must honour or refuse them."""

#: The header for a message's delay, in seconds from the `enqueue`.
DELAY = "batchsender-delay"
#: The header for a message's time to live, in seconds from the `enqueue`.
TTL = "batchsender-ttl"
#: The header for the Unix time when a message is due. `check` may put it in place of `DELAY`.
DUE_AT = "batchsender-due-at"
#: The header for the Unix time when a message expires. `check` may put it in place of `TTL`.
EXPIRES_AT = "batchsender-expires-at"
#: The header for a message's priority, from -100 to 100. Higher goes first.
PRIORITY = "batchsender-priority"

#: All the headers that `batchsender.queues.delivery` makes. A handler must honour or refuse them.
DELIVERY_HEADERS = frozenset({DELAY, TTL, DUE_AT, EXPIRES_AT, PRIORITY})
