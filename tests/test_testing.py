from dataclasses import dataclass

import anyio
import msgspec
import pytest

from batchsender import (
    BlockingSender,
    Codec,
    Format,
    GzipCodec,
    InvalidMessage,
    JsonCodec,
    SenderSettings,
)
from batchsender.handlers.kinesis import KinesisHandler
from batchsender.testing import FakeHandler

from .support.helpers import Stopwatch, let_it_run, make_sender

pytestmark = pytest.mark.anyio


async def test_it_records_every_attempt_and_what_it_confirmed():
    fake = FakeHandler()
    fake.fail({"n": 1}, times=2)
    async with make_sender(fake) as sender:
        sender.enqueue_many([{"n": 1}, {"n": 2}], "orders")
    assert fake.batches == [[{"n": 1}, {"n": 2}], [{"n": 1}], [{"n": 1}]]
    assert fake.payloads == [{"n": 2}, {"n": 1}]


async def test_faults_follow_one_another():
    fake = FakeHandler()
    fake.hang()
    fake.raise_error(KeyError("scripted"), times=2)
    async with make_sender(fake) as sender:
        watch = Stopwatch()
        await sender.send(1, "orders")
    assert 30 < watch.seconds < 31
    assert (len(fake.batches), fake.messages[0].last_error) == (4, "KeyError: 'scripted'")


async def test_recover_lets_a_hung_call_succeed():
    fake = FakeHandler()
    fake.hang(times=None)
    async with make_sender(fake) as sender:
        sender.enqueue(1, "orders")
        await let_it_run()
        assert fake.payloads == []
        fake.recover()
    assert (fake.batches, fake.payloads) == ([[1]], [1])


class Packed(Codec):
    def encode(self, payload, headers):
        return msgspec.msgpack.encode(payload), Format("application/msgpack")


@dataclass
class Order:
    number: int


@pytest.mark.parametrize("codec", [JsonCodec(), GzipCodec(), Packed()])
@pytest.mark.parametrize("make", [Order, lambda number: {"a": number, "b": 0}, str])
async def test_scripts_name_payloads_as_they_were_enqueued(codec, make):
    fake = FakeHandler(codec=codec)
    fake.reject(make(1))
    fake.fail(make(2))
    async with make_sender(fake) as sender:
        sender.enqueue_many(map(make, [1, 2, 3]), "orders")
    assert fake.payloads == [codec.encode(make(number), None)[0] for number in (3, 2)]


async def test_a_fake_like_a_real_handler_refuses_what_that_would():
    fake = FakeHandler(like=KinesisHandler("clicks"))
    async with make_sender(fake, requests_per_worker=1000) as sender:
        for wrong in ({"key": "k" * 300}, {"headers": {"h": "v"}}, {"payload": b"x" * 2**21}):
            with pytest.raises(InvalidMessage):
                sender.enqueue(**{"payload": 1, "channel": "clicks", **wrong})
        sender.enqueue_many([{"n": 1}] * 600, "clicks")
    assert list(map(len, fake.batches)) == [500, 100]
    assert fake.values == [{"n": 1}] * 600


class Real(FakeHandler):
    opened = 0

    async def open(self):
        self.opened += 1


@pytest.mark.parametrize("starts_first", [False, True])
async def test_a_fake_replaces_the_handlers_for_a_block(starts_first):
    real = Real(codec=Packed())
    sender = make_sender(real)
    if starts_first:
        await sender.start()
    with FakeHandler().replacing(sender) as fake:
        fake.reject({"n": 0})
        await sender.start()
        sender.enqueue_many([{"n": 0}, {"n": 1}], "orders")
        assert not await sender.flush()
        assert real.opened == starts_first
    await sender.send({"n": 2}, "orders")
    await sender.aclose()
    assert [msgspec.msgpack.decode(each) for each in fake.payloads] == [{"n": 1}]
    assert [msgspec.msgpack.decode(each) for each in real.payloads] == [{"n": 2}]


@pytest.mark.parametrize("trouble", [FakeHandler.hang, FakeHandler.raise_error])
async def test_what_a_block_leaves_pending_reaches_neither_the_real_handler_nor_the_next_fake(
    sink, trouble
):
    async with make_sender(sink) as sender:
        with FakeHandler().replacing(sender) as first:
            trouble(first, times=None)
            sender.enqueue("tried", "orders")
            await anyio.sleep(1)
            sender.enqueue("untried", "orders")
        sender.enqueue("real", "orders")
        assert await sender.flush(10)
        with FakeHandler().replacing(sender) as second:
            sender.enqueue("left", "orders")
        with FakeHandler().replacing(sender) as third:
            await sender.send("third", "orders")
    assert sorted(first.payloads) == ["tried", "untried"]
    assert (sink.payloads, second.payloads, third.payloads) == (["real"], ["left"], ["third"])


async def test_one_handler_or_on_failure_can_be_replaced_alone(sink, dead_letters):
    other = FakeHandler()
    sender = make_sender(sink, on_failure=dead_letters)
    sender.add_message_handler(other, "other")
    with (
        FakeHandler().replacing(sender, sink) as fake,
        FakeHandler().replacing(sender, dead_letters) as fake_letters,
    ):
        fake.reject(1)
        async with sender:
            sender.broadcast(1, ["orders", "other"])
    assert (other.payloads, fake_letters.payloads) == ([1], [1])
    assert not (sink.batches or dead_letters.batches)


def test_a_blocking_senders_messages_have_arrived_when_the_block_ends():
    real = Real(codec=JsonCodec())
    with BlockingSender(SenderSettings(linger=60)) as sender:
        sender.add_message_handler(real)
        with FakeHandler().replacing(sender) as fake:
            sender.enqueue({"n": 1}, "orders")
        assert fake.values == [{"n": 1}]
    assert not real.batches
