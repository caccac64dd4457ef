"""A Kinesis of four shards that accepts everything, and keeps it to be checked afterward."""

import json
import threading
from contextlib import contextmanager
from hashlib import md5
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec

from tests.support.kinesis import client_options
from tests.support.simulated_kinesis import unpack

SHARDS = [
    {
        "ShardId": f"shardId-{number:012}",
        "HashKeyRange": {
            "StartingHashKey": str(number << 126),
            "EndingHashKey": str((number + 1 << 126) - 1),
        },
        "SequenceNumberRange": {"StartingSequenceNumber": "1"},
    }
    for number in range(4)
]
DESCRIPTION = {"StreamStatus": "ACTIVE", "Shards": SHARDS, "HasMoreShards": False}
RESULTS = [{"ShardId": shard["ShardId"], "SequenceNumber": "4" * 56} for shard in SHARDS]


class Record(msgspec.Struct):
    Data: bytes
    PartitionKey: str


class Request(msgspec.Struct):
    Records: list[Record] = []


class Answering(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        records = msgspec.json.decode(body, type=Request).Records
        self.server.records += records
        results = [RESULTS[md5(each.PartitionKey.encode()).digest()[0] >> 6] for each in records]
        reply = msgspec.json.encode(
            {"FailedRecordCount": 0, "Records": results}
            if records
            else {
                "Shards": SHARDS,
                "StreamDescription": DESCRIPTION,
                "StreamDescriptionSummary": {},
            }
        )
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


class CannedKinesis(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Answering)
        self.records = []
        self.options = client_options(self.server_port)

    def take_events(self):
        records, self.records = self.records, []
        pairs = (pair for record in records for pair in unpack(msgspec.structs.asdict(record)))
        return [json.loads(data) for _, data in pairs]


@contextmanager
def canned_kinesis():
    with CannedKinesis() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
