"""moto's Firehose, CloudWatch Logs and SNS, behind a proxy that adds what moto lacks.

The proxy checks signatures, counts and sizes, corrects moto's indexes of rejected log events, drops
duplicates on a FIFO topic, and fails single records when it is told to.
"""

import json
import re
import threading
import time
import uuid
from base64 import b64decode
from contextlib import suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode

import botocore.session
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from .kinesis import CREDENTIALS, client_options

DAY = 24 * 3600
_AUTHORIZATION = re.compile(r".*/([^/]+)/([^/]+)/aws4_request, SignedHeaders=(.*), Signature=(.*)")
_ENTRY = "PublishBatchRequestEntries.member."


class Refusal(Exception):
    """Its arguments are the code and the words of an error."""


class _Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        with self.server.lock:  # moto loses messages that arrive together.
            status, reply = self.server.serve(self.headers, body)
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply.encode())))
        self.end_headers()
        self.wfile.write(reply.encode())

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


@cache
def _moto(service):
    from moto.server import create_backend_app

    return create_backend_app(service).test_client()


class Aws(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Proxy)
        self.lock = threading.Lock()
        self.options = client_options(self.server_port)
        self.endpoints = {
            f"AWS_ENDPOINT_URL_{service}": self.options["endpoint_url"]
            for service in ("FIREHOSE", "CLOUDWATCH_LOGS", "SNS")
        }
        session = botocore.session.Session()
        self.client = cache(lambda service: session.create_client(service, **self.options))
        self._deduplication_ids = set()
        self._queues = {}
        self.recover()

    def recover(self):
        #: Each as its action and parameters.
        self.requests = []
        #: A function of the action. It may return a status and a body, or raise a Refusal.
        self.answer = lambda action: None
        #: A text, and the failure that the first record to hold it is to meet.
        self.failures = {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def calls(self, action):
        return [parameters for name, parameters in self.requests if name == action]

    # Making and reading destinations.

    def create_delivery_stream(self, name=None):
        from moto.s3.models import s3_backends

        name = name or _new_name()
        s3_backends["123456789012"]["aws"].create_bucket(name, "us-east-1")
        bucket = {
            "RoleARN": "arn:aws:iam::123456789012:role/r",
            "BucketARN": f"arn:aws:s3:::{name}",
        }
        self.client("firehose").create_delivery_stream(
            DeliveryStreamName=name, ExtendedS3DestinationConfiguration=bucket
        )
        return name

    def bucket_of(self, stream):
        """The bytes of all its objects, in the order of their arrival."""
        from moto.s3.models import s3_backends

        with self.lock:
            bucket = s3_backends["123456789012"]["aws"].get_bucket(stream)
            return b"".join(each.value for each in bucket.keys.values())

    def create_log_group(self, name=None):
        name = name or f"/tests/{_new_name()}"
        self.client("logs").create_log_group(logGroupName=name)
        return name

    def log_events(self, group, stream):
        logs = self.client("logs")
        parameters = {"logGroupName": group, "logStreamName": stream, "startFromHead": True}
        events = []
        with suppress(logs.exceptions.ResourceNotFoundException):
            while (page := logs.get_log_events(**parameters))["events"]:
                events += page["events"]
                parameters["nextToken"] = page["nextForwardToken"]
        return events

    def create_topic(self, name=None, *, fifo=False):
        """With a queue that subscribes to it, by raw delivery."""
        name = name or _new_name() + ".fifo" * fifo
        fifo = name.endswith(".fifo")
        sns, sqs = self.client("sns"), self.client("sqs")
        topic = sns.create_topic(Name=name, Attributes={"FifoTopic": "true"} if fifo else {})
        queue = sqs.create_queue(QueueName=name, Attributes={"FifoQueue": "true"} if fifo else {})
        sns.subscribe(
            TopicArn=topic["TopicArn"],
            Protocol="sqs",
            Endpoint=topic["TopicArn"].replace(":sns:", ":sqs:"),
            Attributes={"RawMessageDelivery": "true"},
        )
        self._queues[topic["TopicArn"]] = (queue["QueueUrl"], [])
        return topic["TopicArn"]

    def published(self, topic_arn):
        """All that the topic's queue has had."""
        sqs = self.client("sqs")
        url, seen = self._queues[topic_arn]
        while messages := sqs.receive_message(
            QueueUrl=url,
            MaxNumberOfMessages=10,
            MessageAttributeNames=["All"],
            AttributeNames=["All"],
        ).get("Messages"):
            seen += messages
            entries = [
                {"Id": m["MessageId"], "ReceiptHandle": m["ReceiptHandle"]} for m in messages
            ]
            sqs.delete_message_batch(QueueUrl=url, Entries=entries)
        return list(seen)

    # The proxy.

    def serve(self, headers, body):
        is_json = "X-Amz-Target" in headers
        parameters = json.loads(body) if is_json else dict(parse_qsl(body.decode()))
        action = headers["X-Amz-Target"].partition(".")[2] if is_json else parameters["Action"]
        self.requests.append((action, parameters))

        def forward(parameters):
            data = json.dumps(parameters) if is_json else urlencode(parameters)
            kept = {name: value for name, value in headers.items() if name != "Content-Length"}
            reply = _moto(service).post("/", data=data, headers=kept)
            return reply.status_code, reply.text

        operations = {
            "PutRecordBatch": self._put_record_batch,
            "PutLogEvents": self._put_log_events,
            "PublishBatch": self._publish_batch,
        }
        try:
            service = _service_that_is_signed_for(headers, body)
            if answer := self.answer(action):
                return answer
            if action in operations:
                return operations[action](parameters, forward)
            return forward(parameters)
        except Refusal as refusal:
            code, words = refusal.args
            if is_json:
                return 400, json.dumps({"__type": code, "message": words})
            error = f"<Error><Code>{code}</Code><Message>{words}</Message></Error>"
            return 400, f"<ErrorResponse>{error}</ErrorResponse>"

    def _failure_of(self, data):
        text = next((text for text in self.failures if text.encode() in data), None)
        return self.failures.pop(text, None)

    def _put_record_batch(self, parameters, forward):
        records = parameters["Records"]
        data = [b64decode(record["Data"]) for record in records]
        sizes = list(map(len, data))
        if not 1 <= len(sizes) <= 500 or max(sizes) > 1_024_000 or sum(sizes) > 4_000_000:
            raise Refusal("InvalidArgumentException", "The request is over a limit")
        codes = list(map(self._failure_of, data))
        passed = [record for record, code in zip(records, codes, strict=True) if not code]
        status, reply = forward({**parameters, "Records": passed})
        if status != 200:
            return status, reply
        stored = iter(json.loads(reply)["RequestResponses"])
        results = [{"ErrorCode": c, "ErrorMessage": "No."} if c else next(stored) for c in codes]
        failed = len(records) - len(passed)
        return 200, json.dumps({"FailedPutCount": failed, "RequestResponses": results})

    def _put_log_events(self, parameters, forward):
        events = parameters["logEvents"]
        sizes = [len(event["message"].encode()) for event in events]
        if not 1 <= len(sizes) <= 10_000 or not min(sizes) or sum(sizes) + 26 * len(sizes) > 2**20:
            raise Refusal("InvalidParameterException", "The request is over a limit")
        if events[-1]["timestamp"] - events[0]["timestamp"] > DAY * 1000:
            raise Refusal("InvalidParameterException", "The batch spans more than 24 hours")
        status, reply = forward(parameters)
        if status != 200 or not (rejected := json.loads(reply).get("rejectedLogEventsInfo")):
            return status, reply
        # moto gives the last event of each range. AWS gives an exclusive end, and the first event.
        if "tooOldLogEventEndIndex" in rejected:
            rejected["tooOldLogEventEndIndex"] += 1
        if "tooNewLogEventStartIndex" in rejected:
            latest = (time.time() + 2 * 3600) * 1000
            rejected["tooNewLogEventStartIndex"] = sum(e["timestamp"] <= latest for e in events)
        return 200, json.dumps({"rejectedLogEventsInfo": rejected})

    def _publish_batch(self, parameters, forward):
        entries, size = {}, 0
        for name, value in parameters.items():
            if name.startswith(_ENTRY):
                number, _, field = name.removeprefix(_ENTRY).partition(".")
                entries.setdefault(number, {})[field] = value
                if field == "Message" or field.startswith("MessageAttributes"):
                    size += len(b64decode(value) if "BinaryValue" in field else value.encode())
        if size > 256 * 1024:
            raise Refusal("BatchRequestTooLong", "The batch is too long")
        successful = failed = ""
        passed, count = {n: v for n, v in parameters.items() if not n.startswith(_ENTRY)}, 0
        for entry in entries.values():
            if failure := self._failure_of(entry["Message"].encode()):
                code, words, is_senders_fault = failure
                failed += (
                    f"<member><Id>{entry['Id']}</Id><Code>{code}</Code><Message>{words}</Message>"
                    f"<SenderFault>{str(is_senders_fault).lower()}</SenderFault></member>"
                )
            elif self._is_a_duplicate(parameters["TopicArn"], entry):
                successful += f"<member><Id>{entry['Id']}</Id></member>"
            else:
                count += 1
                passed |= {f"{_ENTRY}{count}.{field}": value for field, value in entry.items()}
        status, reply = forward(passed)
        for name, members in {"Successful": successful, "Failed": failed}.items():
            reply = re.sub(f"<{name} ?/>", f"<{name}></{name}>", reply)
            reply = reply.replace(f"</{name}>", f"{members}</{name}>")
        return status, reply

    def _is_a_duplicate(self, topic_arn, entry):
        if "MessageDeduplicationId" not in entry:
            return False
        key = (topic_arn, entry["MessageDeduplicationId"])
        was_seen = key in self._deduplication_ids
        self._deduplication_ids.add(key)
        return was_seen


def _service_that_is_signed_for(headers, body):
    region, service, names, signature = _AUTHORIZATION.match(headers["Authorization"]).groups()
    signed = {name: headers[name] for name in names.split(";")}
    request = AWSRequest("POST", f"http://{headers['Host']}/", signed, body)
    request.context["timestamp"] = headers["X-Amz-Date"]
    auth = SigV4Auth(Credentials(*CREDENTIALS.values()), service, region)
    expected = auth.signature(
        auth.string_to_sign(request, auth.canonical_request(request)), request
    )
    if signature != expected:
        raise Refusal("InvalidSignatureException", "The signature does not match")
    return service


def _new_name():
    return f"test-{uuid.uuid4().hex}"
