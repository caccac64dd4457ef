"""A dead letter that is sent again is encoded once, whatever the codec."""

import gzip
import zlib

import msgspec
import pytest

from batchsender import (
    BufferFull,
    Codec,
    Failover,
    Format,
    GzipCodec,
    InvalidMessage,
    JsonCodec,
    ZstdCodec,
)
from batchsender.queues import Worker, WorkerSettings, open_queue
from batchsender.testing import FakeHandler

from ..support.helpers import backends, make_sender

pytestmark = [pytest.mark.anyio, backends("asyncio")]


class Packed(Codec):
    def encode(self, payload, headers):
        return msgspec.msgpack.encode(payload), Format("application/msgpack")


class Wrapped(JsonCodec):
    def encode(self, payload, headers):
        return super().encode({"data": payload}, headers)


class Opaque(Codec):
    def encode(self, payload, headers):
        return repr(payload).encode()[::-1], Format("application/octet-stream")


class Deflated(Codec):
    def encode(self, payload, headers):
        return zlib.compress(msgspec.json.encode(payload)), Format("application/json", "deflate")


CODECS = [JsonCodec(), GzipCodec(), ZstdCodec(), Packed(), Wrapped(), Opaque(), Deflated()]
CODECS += [GzipCodec(Packed()), GzipCodec(Wrapped())]
each_codec = pytest.mark.parametrize("codec", CODECS, ids=lambda codec: type(codec).__name__)


async def give_one_up(destination, on_failure, **options):
    destination.raise_error(times=None)
    sender = make_sender(destination, on_failure=on_failure, **options)
    await sender.start()
    sender.enqueue({"id": 7}, "events", key="k", headers={"h": "v"})
    await sender.aclose(0.01)
    destination.recover()


async def drain(queue, destination):
    worker = Worker(queue, WorkerSettings(max_idle=0))
    worker.add_message_handler(destination)
    await worker.run()


@each_codec
async def test_a_worker_sends_a_dead_letter_as_the_sender_would_have(codec, tmp_path):
    destination = FakeHandler(codec=codec)
    async with open_queue(f"sqlite:///{tmp_path}/dead.db") as dead:
        await give_one_up(destination, dead)
        await dead.retry("events")
        await drain(dead, destination)
    [message] = destination.messages
    assert (message.payload, message.format) == codec.encode({"id": 7}, None)
    assert (message.key, message.headers) == ("k", {"h": "v"})


@each_codec
async def test_a_failover_encodes_no_dead_letter_twice(codec):
    destination, spare = FakeHandler(codec=codec), FakeHandler(codec=JsonCodec())
    async with open_queue("memory://") as dead:
        await give_one_up(destination, dead)
        await dead.retry("events")
        if codec.encode(1, None)[1].content_encoding != "deflate":  # No worker can undo that one.
            await drain(dead, Failover(destination, spare))
    letters = FakeHandler(codec=codec)
    await give_one_up(FakeHandler(codec=codec), Failover(letters, spare))
    assert {*destination.payloads, *letters.payloads} == {codec.encode({"id": 7}, None)[0]}


async def test_a_resubmitted_message_replaces_its_failed_row_in_the_spool(sink, tmp_path):
    dead, spool = [], tmp_path / "events.db"
    sink.reject("sent later", "fails again", "left alone")
    async with make_sender(sink, spool=spool, on_failure=dead.extend) as sender:
        sender.enqueue_many(["sent later", "fails again", "left alone"], "events")
        await sender.flush()
        sink.recover()
        sink.reject("fails again")
        sender.resubmit(dead[:2])
    async with open_queue(f"sqlite:///{spool}") as queue:
        failed = [envelope.payload for envelope in await queue.peek("events", "failed")]
    assert (sink.payloads, failed) == (["sent later"], ["left alone", "fails again"])


@each_codec
async def test_a_worker_still_encodes_an_ordinary_message(codec):
    destination = FakeHandler(codec=codec)
    async with open_queue("memory://") as queue:
        await queue.publish([{"id": 7}], "events")
        await drain(queue, destination)
    assert destination.payloads == [codec.encode({"id": 7}, None)[0]]


async def test_a_queue_and_a_handler_with_the_same_codec_encode_once():
    destination = FakeHandler(codec=GzipCodec(Packed()))
    async with open_queue("memory://", codec=GzipCodec(Packed())) as queue:
        await queue.publish([{"id": 7}], "events")
        await drain(queue, destination)
    assert msgspec.msgpack.decode(gzip.decompress(destination.payloads[0])) == {"id": 7}


@each_codec
@pytest.mark.parametrize("has_spool", [False, True])
async def test_resubmit_keeps_the_bytes_the_id_the_key_and_the_headers(codec, has_spool, tmp_path):
    destination, dead = FakeHandler(codec=codec), []
    await give_one_up(destination, dead.extend)
    async with make_sender(destination, spool=tmp_path / "s.db" if has_spool else None) as sender:
        sender.resubmit(dead)
    [message] = destination.messages
    assert (message.payload, message.format) == codec.encode({"id": 7}, None)
    assert (message.id, message.key, message.headers) == (dead[0].id, "k", {"h": "v"})
    assert (message.retry_count, message.last_error, message.is_dead_letter) == (0, None, False)


@pytest.mark.parametrize(
    ("first", "second", "payload"),
    [(GzipCodec(), None, {"id": 7}), (None, JsonCodec(), b'{"id":7}'), (None, None, {"id": 7})],
)
async def test_resubmit_suits_the_channels_present_handler(first, second, payload):
    dead, destination = [], FakeHandler(codec=second)
    await give_one_up(FakeHandler(codec=first), dead.extend)
    async with make_sender(destination) as sender:
        sender.resubmit(dead)
    assert destination.payloads == [payload]


async def test_resubmit_accepts_all_or_none(sink):
    dead = []
    sink.reject(1, 2, 3)
    async with make_sender(sink, on_failure=dead.extend) as sender:
        sender.enqueue(1, "a")
        sender.enqueue_many([2, 3], "b")
    for limit in ({"max_pending": 1}, {"max_total_pending": 2}):
        sender = make_sender(sink, **limit)
        with pytest.raises(BufferFull):
            sender.resubmit(dead)
        assert (sender.stats().pending, sender.stats().refused) == (0, 3)
    with pytest.raises(InvalidMessage, match="use enqueue"):
        sender.resubmit([1])
