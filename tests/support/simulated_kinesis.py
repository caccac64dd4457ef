"""A Kinesis that throttles and reshards, which no emulator does. It needs no socket, and so runs in
virtual time: it answers at botocore's `before-send` event, in a session that the handler is given.
"""

import asyncio
import base64
import hashlib
import json
from collections import Counter, deque
from dataclasses import dataclass, field

from aiobotocore.awsrequest import AioAWSResponse
from aiobotocore.session import AioSession
from aws_kinesis_agg.deaggregator import deaggregate_records

from .kinesis import client_options

THROTTLED = "ProvisionedThroughputExceededException"


def hash_of(key):
    return int.from_bytes(hashlib.md5(key.encode()).digest())


def unpack(record):
    """The (key, data) pairs in a record, according to AWS's own aws-kinesis-agg."""
    event = {  # as Lambda gets it
        "kinesisSchemaVersion": "1.0",
        "sequenceNumber": "1",
        "approximateArrivalTimestamp": 0,
        "partitionKey": record["PartitionKey"],
        "data": base64.b64encode(record["Data"]),
    }
    inner = [each["kinesis"] for each in deaggregate_records([{"kinesis": event}])]
    return [(each["partitionKey"], base64.b64decode(each["data"])) for each in inner]


def read_as_kcl(records, start, end):
    """KCL drops a whole aggregate if any of its keys is outside the shard's range."""
    messages = []
    for pairs in map(unpack, records):
        if len(pairs) == 1 or all(start <= hash_of(key) <= end for key, _ in pairs):
            messages += pairs
    return messages


class Limit:
    """1,000 records and 1 MB a second. AWS does not say how it measures, so here are 3 ways."""

    def __init__(self, kind, share=1.0):
        self.kind, self.share = kind, share
        self._used, self._history, self._at = [0.0, 0.0], deque(), 0.0

    def admit(self, size, now):
        if self.kind == "bucket":
            self._used = [max(0, used - (now - self._at) * self.share) for used in self._used]
        elif self.kind == "fixed" and int(now) != int(self._at):
            self._used = [0, 0]
        while self._history and self._history[0][0] <= now - 1:
            self._used = [
                used - cost
                for used, cost in zip(self._used, self._history.popleft()[1], strict=True)
            ]
        self._at, costs = now, (1 / 1000, size / 1_000_000)
        wanted = [used + cost for used, cost in zip(self._used, costs, strict=True)]
        if max(wanted) > self.share + 1e-9:
            return False
        self._used = wanted
        if self.kind == "sliding":
            self._history.append((now, costs))
        return True


@dataclass
class Shard:
    id: str
    start: int
    end: int
    limit: Limit | None = None
    is_open: bool = True
    records: list = field(default_factory=list)


class Refusal(Exception):
    pass


class SimulatedKinesis:
    def __init__(self, shards=1, *, limit=None, share=1.0, latency=0.02):
        self.latency = latency
        self.shards = []
        self._make_limit = lambda: limit and Limit(limit, share)
        self.recreate(shards)
        self.denied = set()
        self.limited = set()  # operations that AWS throttles
        self.delays = {}  # by operation, beyond the latency
        self.names_throttled_shards = True
        self.throttles_whole_requests = False
        self.ignores_keys = False
        self.page_size = 1000
        self.entry_error = lambda shard, record: None
        self.calls = Counter()
        self.requests = []
        self.offered = self.throttled = 0
        session = AioSession()
        session.register("before-send.kinesis", self._answer)
        self.options = {"session": session, **client_options(1)}

    def recreate(self, count):
        self.shards = []
        for number in range(count):
            self._add(2**128 * number // count, 2**128 * (number + 1) // count - 1)

    def _add(self, start, end):
        self.shards.append(Shard(f"shardId-{len(self.shards):012}", start, end, self._make_limit()))

    def split(self, number):
        parent = self.shards[number]
        parent.is_open, middle = False, (parent.start + parent.end) // 2
        self._add(parent.start, middle)
        self._add(middle + 1, parent.end)

    def merge(self, left, right):
        self.shards[left].is_open = self.shards[right].is_open = False
        self._add(self.shards[left].start, self.shards[right].end)

    def shard_of(self, key):
        key_hash, open_shards = hash_of(key), [shard for shard in self.shards if shard.is_open]
        if self.ignores_keys:
            return open_shards[self.offered % len(open_shards)]
        return next(shard for shard in open_shards if shard.start <= key_hash <= shard.end)

    def messages(self):
        """As (key, data), parents before their children."""
        return [pair for s in self.shards for pair in read_as_kcl(s.records, s.start, s.end)]

    def numbers(self):
        return [int(data) for _, data in self.messages()]

    async def _answer(self, request, **_):
        target = request.headers["X-Amz-Target"]
        operation = (target if isinstance(target, str) else target.decode()).split(".")[1]
        self.calls[operation] += 1
        await asyncio.sleep(self.latency / 2 + self.delays.get(operation, 0))
        try:
            if operation in self.denied:
                raise Refusal("AccessDeniedException")
            if operation in self.limited:
                raise Refusal("LimitExceededException")
            status, body = 200, getattr(self, f"_{operation}")(**json.loads(request.body))
        except Refusal as refusal:
            status, body = 400, {"__type": str(refusal), "message": "simulated"}
        await asyncio.sleep(self.latency / 2)
        response = AioAWSResponse(request.url, status, {}, None)
        response._content = json.dumps(body).encode()
        return response

    def _DescribeStreamSummary(self, StreamName):
        strategy = "AUTO" if self.ignores_keys else "USER_PARTITION_KEY"
        return {"StreamDescriptionSummary": {"RecordDistributionStrategy": strategy}}

    def _ListShards(self, StreamName=None, NextToken=None):
        if StreamName and NextToken:
            raise Refusal("InvalidArgumentException")
        first = int(NextToken or 0)
        after = first + self.page_size
        shards = [
            {
                "ShardId": shard.id,
                "HashKeyRange": {
                    "StartingHashKey": str(shard.start),
                    "EndingHashKey": str(shard.end),
                },
                "SequenceNumberRange": {} if shard.is_open else {"EndingSequenceNumber": "9"},
            }
            for shard in self.shards[first:after]
        ]
        return {"Shards": shards, **({"NextToken": str(after)} if after < len(self.shards) else {})}

    def _PutRecords(self, StreamName, Records):
        records = [{**record, "Data": base64.b64decode(record["Data"])} for record in Records]
        self.requests.append(records)
        sizes = [len(record["Data"]) + len(record["PartitionKey"].encode()) for record in records]
        if len(records) > 500 or max(sizes) > 2**20 or sum(sizes) > 10 * 2**20:
            raise Refusal("ValidationException")
        # Last to first, since Kinesis promises no order within a request.
        results = [self._put(*pair) for pair in reversed(list(zip(records, sizes, strict=True)))][
            ::-1
        ]
        if self.throttles_whole_requests and all(r.get("ErrorCode") == THROTTLED for r in results):
            raise Refusal(THROTTLED)
        return {"Records": results}

    def _put(self, record, size):
        self.offered += 1
        shard, now = self.shard_of(record["PartitionKey"]), asyncio.get_running_loop().time()
        code = self.entry_error(shard, record)
        if code is None and shard.limit and not shard.limit.admit(size, now):
            code = THROTTLED
        if code is None:
            shard.records.append(record)
            return {"ShardId": shard.id, "SequenceNumber": str(self.offered)}
        self.throttled += code == THROTTLED
        where = f" for shard {shard.id} in stream" if self.names_throttled_shards else ""
        return {"ErrorCode": code, "ErrorMessage": f"Rate exceeded{where}"}
