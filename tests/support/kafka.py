"""librdkafka's mock cluster, a second client that reads it, and a proxy with the checks it lacks.

The cluster speaks Kafka's protocol on loopback ports, from a thread of this process. The Python
binding cannot inject its faults, so it is driven through its C API.
"""

import ctypes
import itertools
import socket
import socketserver
import threading
import time
from contextlib import closing, suppress
from ctypes import c_char_p, c_int, c_size_t, c_void_p

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition, cimpl

PRODUCE = 0  # the request's API key

_library = ctypes.CDLL(cimpl.__file__)
for _name in ("conf_new", "new", "mock_cluster_new"):
    getattr(_library, f"rd_kafka_{_name}").restype = c_void_p
_library.rd_kafka_mock_cluster_bootstraps.restype = c_char_p
_topic_numbers = itertools.count()


class MockKafka:
    """Its brokers are numbered from 1. Each partition keeps only its last 5 MB."""

    def __init__(self, brokers=1):
        config = c_void_p(_library.rd_kafka_conf_new())
        _library.rd_kafka_conf_set(config, b"log_level", b"0", None, c_size_t(0))
        self._owner = c_void_p(_library.rd_kafka_new(0, config, None, c_size_t(0)))
        self._cluster = c_void_p(_library.rd_kafka_mock_cluster_new(self._owner, brokers))
        self.servers = self.call("cluster_bootstraps").decode()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.call("cluster_destroy")
        _library.rd_kafka_destroy(self._owner)

    def call(self, name, *arguments):
        """Call the function `rd_kafka_mock_NAME` of rdkafka_mock.h."""
        arguments = [each.encode() if isinstance(each, str) else each for each in arguments]
        return getattr(_library, f"rd_kafka_mock_{name}")(self._cluster, *arguments)

    @property
    def port(self):
        return int(self.servers.rpartition(":")[2])

    def advertise(self, port):
        """Have the metadata send clients to a proxy in place of the only broker."""
        self.call("broker_set_host_port", 1, "127.0.0.1", port)

    def create_topic(self, partitions=1):
        topic = f"topic-{next(_topic_numbers)}"
        assert self.call("topic_create", topic, partitions, 1) == 0
        return topic

    def fail_next_produce(self, *codes):
        errors = (c_int * len(codes))(*codes)
        self.call("push_request_errors_array", PRODUCE, c_size_t(len(codes)), errors)

    def records(self, topic):
        """Everything in the topic, in order within each partition."""
        config = {
            "bootstrap.servers": self.servers,
            "group.id": "reader",
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "check.crcs": True,
            "fetch.wait.max.ms": 1,
            "fetch.queue.backoff.ms": 1,
            "log_level": 0,
        }
        with closing(Consumer(config)) as consumer:
            unread = set(consumer.list_topics(topic, timeout=10).topics[topic].partitions)
            consumer.assign([TopicPartition(topic, each, OFFSET_BEGINNING) for each in unread])
            records = []
            deadline = time.monotonic() + 30
            while unread:
                assert time.monotonic() < deadline, f"partitions {unread} have no end"
                for record in consumer.consume(10_000, timeout=0.005):
                    if record.error() is None:
                        records.append(record)
                    else:
                        assert record.error().code() == KafkaError._PARTITION_EOF, record.error()
                        unread.discard(record.partition())
            return records

    def values(self, topic):
        return [record.value() for record in self.records(topic)]


class CheckingProxy(socketserver.ThreadingTCPServer):
    """Stands before a cluster of one broker, and passes on one request at a time.

    `judge(request)` returns the error code for a Produce request, or None to let it be stored.
    """

    daemon_threads = True

    def __init__(self, kafka, judge=lambda request: None):
        super().__init__(("127.0.0.1", 0), None)
        self.kafka = kafka
        self.judge = judge
        self.produce_requests = []
        self.answers_to_lose = 0
        self.servers = f"127.0.0.1:{self.server_address[1]}"
        self._broker = ("127.0.0.1", kafka.port)
        self._one_at_a_time = threading.Lock()

    def __enter__(self):
        self.kafka.advertise(self.server_address[1])
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.kafka.advertise(self.kafka.port)
        self.shutdown()
        self.server_close()

    def finish_request(self, client, address):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError), socket.create_connection(self._broker) as broker:
            while request := _read_frame(client):
                is_produce = int.from_bytes(request[4:6]) == PRODUCE
                with self._one_at_a_time:
                    if is_produce:
                        self.produce_requests.append(request)
                        if code := self.judge(request):
                            self.kafka.fail_next_produce(code)
                    broker.sendall(request)
                    answer = _read_frame(broker)
                if is_produce and self.answers_to_lose:
                    self.answers_to_lose -= 1
                    return
                client.sendall(answer)


def _read_frame(connection):
    length = connection.recv(4, socket.MSG_WAITALL)
    return length and length + connection.recv(int.from_bytes(length), socket.MSG_WAITALL)
