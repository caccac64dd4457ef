"""kinesalite with botocore as its independent client, and a fake for faults that it cannot make."""

import base64
import json
import ssl
import time
import uuid
from pathlib import Path

import botocore.session
import trustme
from aiohttp import web

from .processes import Server, free_ports, require

KINESALITE = Path(__file__).parents[2] / ".tools/node_modules/kinesalite"
CREDENTIALS = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}


def client_options(port, scheme="http"):
    url = f"{scheme}://127.0.0.1:{port}"
    return {"endpoint_url": url, "region_name": "us-east-1", **CREDENTIALS}


class Kinesalite:
    def __init__(self, folder, port=None):
        self._folder = folder
        self.port = port or free_ports(1)[0]
        self.options = client_options(self.port)
        self.environment = {
            "AWS_ENDPOINT_URL": self.options["endpoint_url"],
            "AWS_DEFAULT_REGION": self.options["region_name"],
            **{name.upper(): value for name, value in CREDENTIALS.items()},
        }
        self.client = botocore.session.Session().create_client("kinesis", **self.options)

    def __enter__(self):
        if not KINESALITE.exists():
            raise RuntimeError("kinesalite is missing; run python3 scripts/test.py to install it")
        # Its own command line would listen on every interface.
        program = (
            "require(process.argv[1])({createStreamMs: 0, updateStreamMs: 0, shardLimit: 1000})"
            ".listen(+process.argv[2], '127.0.0.1')"
        )
        command = [require("node"), "-e", program, str(KINESALITE), str(self.port)]
        self._server = Server(command, self.port, self._folder / "kinesalite.log")
        return self

    def __exit__(self, *_):
        self._server.kill()

    def create_stream(self, name=None, shards=1):
        name = name or f"test-{uuid.uuid4().hex}"
        self.client.create_stream(StreamName=name, ShardCount=shards)
        self.wait_until_active(name)
        return name

    def wait_until_active(self, stream):
        describe = self.client.describe_stream_summary
        while describe(StreamName=stream)["StreamDescriptionSummary"]["StreamStatus"] != "ACTIVE":
            time.sleep(0.01)

    def shards(self, stream):
        return self.client.list_shards(StreamName=stream)["Shards"]

    def read_shard(self, stream, shard_id):
        position = self.client.get_shard_iterator(
            StreamName=stream, ShardId=shard_id, ShardIteratorType="TRIM_HORIZON"
        )["ShardIterator"]
        records = []
        while position:
            page = self.client.get_records(ShardIterator=position)
            records += page["Records"]
            position = page["Records"] and page.get("NextShardIterator")
        return records

    def records(self, stream):
        shards = self.shards(stream)
        return [record for shard in shards for record in self.read_shard(stream, shard["ShardId"])]

    def bodies(self, stream):
        return [record["Data"] for record in self.records(stream)]


class FakeKinesis:
    """Allows only PutRecords. `entry_error(data)` fails single records; `reply`, whole requests.

    With `ca_file` it speaks TLS, and writes the certificate of its authority there.
    """

    def __init__(self, ca_file=None):
        self._tls = None
        if ca_file:
            authority = trustme.CA()
            authority.cert_pem.write_to_path(ca_file)
            self._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            authority.issue_cert("127.0.0.1").configure_cert(self._tls)
        self.requests = []
        self.stored = []
        self.entry_error = lambda data: None
        self.reply = None

    async def __aenter__(self):
        application = web.Application(client_max_size=2**25)
        application.router.add_post("/{path:.*}", self._answer)
        self._runner = web.AppRunner(application, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self._tls).start()
        self.options = client_options(
            self._runner.addresses[0][1], "https" if self._tls else "http"
        )
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def fail_requests(self, code, message="", status=400):
        self.reply = (status, json.dumps({"__type": code, "message": message}))

    async def _answer(self, request):
        if not request.headers["X-Amz-Target"].endswith("PutRecords"):
            return web.json_response({"__type": "AccessDeniedException"}, status=400)
        raw = await request.read()
        body = json.loads(raw)
        self.requests.append(
            {"path": request.raw_path, "headers": request.headers, "body": raw, **body}
        )
        if self.reply:
            return web.Response(status=self.reply[0], text=self.reply[1])
        results = []
        for record in body["Records"]:
            data = base64.b64decode(record["Data"])
            if code := self.entry_error(data):
                results.append({"ErrorCode": code, "ErrorMessage": "as scripted"})
            else:
                self.stored.append(data)
                number = str(len(self.stored))
                results.append({"ShardId": "shardId-000000000000", "SequenceNumber": number})
        failed = sum("ErrorCode" in result for result in results)
        return web.json_response({"FailedRecordCount": failed, "Records": results})
