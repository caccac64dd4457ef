"""The bounds count all that a message holds, whatever it is made of."""

import asyncio
import json
import random
import time
import tracemalloc
from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace

import msgspec
import pydantic
import pytest

from batchsender import BufferFull, MessageTooLarge

from ..support.helpers import make_sender

MIB = 2**20


@dataclass
class Item:
    text: str


@dataclass(slots=True)
class Order:
    items: list


class Struct(msgspec.Struct, gc=False):
    text: str


class Model(pydantic.BaseModel):
    text: str


Pair = namedtuple("Pair", "number text")


def text(number, length=5000):
    return f"{number:0{length}}"


def record(number):
    return json.loads(json.dumps({f"field_{each}": f"{number}-{each}" for each in range(20)}))


def with_a_cycle(number):
    payload = {"text": text(number)}
    payload["self"] = payload
    return payload


PAYLOADS = {
    "dict": lambda n: {"text": text(n)},
    "parsed JSON": record,
    "numbers": lambda n: [n + each / 2 for each in range(300)],
    "nested": lambda n: {"a": [{"b": (deque([OrderedDict(c={text(n)})]),)}]},
    "long keys": lambda n: {text(n): 1},
    "odd keys": lambda n: {n: text(n), (n, n): None},
    "dataclasses": lambda n: Order([Item(text(n))]),
    "struct": lambda n: Struct(text(n)),
    "pydantic": lambda n: Model(text=text(n)),
    "namedtuple": lambda n: Pair(n, text(n)),
    "cycle": with_a_cycle,
    "emoji": lambda n: "\N{ROCKET}" + text(n) if n > 10 else text(n),
    "small, then large": lambda n: {"text": text(n, 10 if n < 100 else 20_000)},
    "every other": lambda n: {"text": text(n, 10 if n % 2 else 10_000)},
    "a few large": lambda n: {"text": text(n, 5000 if random.Random(n).random() < 0.05 else 10)},
}


def memory_when_full(sender, enqueue):
    tracemalloc.start()
    try:
        for number in count():
            enqueue(number)
    except BufferFull:
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("make", PAYLOADS.values(), ids=PAYLOADS)
def test_a_payload_counts_about_what_it_holds(sink, make):
    sender = make_sender(sink, max_pending_bytes=8 * MIB)
    used = memory_when_full(sender, lambda n: sender.enqueue(make(n), "events"))
    assert 5 * MIB < used < 14 * MIB


@pytest.mark.parametrize(
    "enqueue",
    [
        lambda sender, n: sender.enqueue(b"x", "events", key=text(n)),
        lambda sender, n: sender.enqueue(b"x", "events", headers={"h": text(n)}),
        lambda sender, n: sender.enqueue(b"x", "events", headers={"h": [text(n).encode()]}),
        lambda sender, n: sender.enqueue({"text": text(n)}, "events", key="k"),
        lambda sender, n: sender.enqueue_many([{"text": text(n + m)} for m in range(9)], "events"),
        lambda sender, n: sender.enqueue(text(n), text(1)),
    ],
    ids=["key", "header", "nested header", "dict with a key", "many", "channel name"],
)
def test_every_part_and_every_way_in_counts(sink, enqueue):
    sender = make_sender(sink, max_pending_bytes=8 * MIB)
    assert 6 * MIB < memory_when_full(sender, lambda n: enqueue(sender, n)) < 10 * MIB


def test_payloads_that_grow_on_many_channels_at_once_are_noticed(sink):
    def enqueue(number):
        sender.enqueue({"text": text(number, 10 if number < 1000 else 100_000)}, f"{number % 200}")

    sender = make_sender(sink, max_total_bytes=16 * MIB)
    assert memory_when_full(sender, enqueue) < 32 * MIB


def test_a_payload_that_took_long_to_build_is_always_measured(sink):
    sender = make_sender(sink)
    for _ in range(10):
        for number in range(100):
            sender.enqueue({"n": number}, "events")
        time.sleep(0.003)
        sender.enqueue({"text": "x" * MIB}, "events")
        assert sender.stats().pending_bytes > sender.pending_message_count // 101 * MIB


def test_what_a_payload_shares_with_the_program_does_not_count(sink):
    service = SimpleNamespace(cache=[text(number) for number in range(1000)])
    users = [service] * 10
    loop = asyncio.new_event_loop()
    sender = make_sender(sink)
    sender.enqueue({"by": users[0], "reply": loop.create_future(), "call": json.dumps}, "events")
    loop.close()
    assert sender.stats().pending_bytes < 20_000


def test_an_object_that_cannot_be_measured_is_accepted(sink):
    class Odd:
        def __sizeof__(self):
            raise RuntimeError

    sender = make_sender(sink)
    sender.enqueue([Odd()], "events")
    assert sender.pending_message_count == 1


@pytest.mark.parametrize(
    "arguments", [{"payload": {"text": text(1)}}, {"payload": b"", "headers": {"h": text(1)}}]
)
def test_a_message_that_could_never_fit_is_refused_for_good(sink, arguments):
    sender = make_sender(sink, max_pending_bytes=4000)
    with pytest.raises(MessageTooLarge, match="raise max_pending_bytes"):
        sender.enqueue(channel="events", **arguments)


def test_a_handlers_limit_is_for_the_payload_alone(sink):
    sink.max_message_bytes = 100
    sender = make_sender(sink)
    sender.enqueue(b"x" * 100, "events", key="k", headers={"h": "v"})
    assert sender.pending_message_count == 1


@pytest.mark.parametrize("channels", [1, 7, 300])
def test_max_total_pending_bounds_all_channels_together(sink, channels):
    sender = make_sender(sink, max_total_pending=5000)
    with pytest.raises(BufferFull, match="max_total_pending=5000"):
        for number in range(6000):
            sender.enqueue(b"x", f"channel-{number % channels}")
    assert sender.pending_message_count == 5000


@pytest.mark.anyio
async def test_a_put_waits_for_room_under_max_total_pending(sink):
    async with make_sender(sink, max_total_pending=2) as sender:
        for number in range(20):
            await sender.put(number, f"channel-{number % 5}", timeout=1)
            assert sender.pending_message_count <= 2
    assert sorted(sink.payloads) == list(range(20))
