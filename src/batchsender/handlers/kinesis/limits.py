"""What Kinesis allows, and how much the handler remembers."""

from ...toolkit import MIB

MAX_RECORDS = 500
MAX_KEY_LENGTH = 256
MAX_KEY_BYTES = 4 * MAX_KEY_LENGTH
MAX_AGGREGATE_BYTES = MIB
# Half of what AWS allows: emulators refuse more, and a shard takes only 1 MB a second.
MAX_REQUEST_BYTES = 5 * MIB

SHARD_RECORDS_PER_SECOND = 1000
SHARD_BYTES_PER_SECOND = 1_000_000

#: How many streams keep their shard map and rate limiters.
MOST_STREAMS = 1000
