"""The headers that `batchsender.queues.delivery` makes. A handler must honour or refuse them."""

#: Seconds from the `enqueue`.
DELAY = "batchsender-delay"
TTL = "batchsender-ttl"
#: The same two as Unix times, which a handler's `check` may put in their place.
DUE_AT = "batchsender-due-at"
EXPIRES_AT = "batchsender-expires-at"
#: From -100 to 100. Higher goes first.
PRIORITY = "batchsender-priority"

DELIVERY_HEADERS = frozenset({DELAY, TTL, DUE_AT, EXPIRES_AT, PRIORITY})
