import dataclasses
import enum
import gzip
import json
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import attrs
import pydantic
import pytest
import zstandard

from batchsender import ConfigurationError, EncodeError, Format, GzipCodec, JsonCodec, ZstdCodec
from batchsender.testing import FakeHandler

from ..support.helpers import make_sender

pytestmark = pytest.mark.anyio

MOMENT = datetime(2020, 1, 2, 3, 4, 5, tzinfo=UTC)


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Plain:
    n: int


@attrs.define
class Attributed:
    n: int


class Model(pydantic.BaseModel):
    at: datetime


@pytest.mark.parametrize(
    ("payload", "body", "content_type"),
    [
        (b"\xff", b"\xff", "application/octet-stream"),
        (bytearray(b"ab"), b"ab", "application/octet-stream"),
        (memoryview(b"ab"), b"ab", "application/octet-stream"),
        ("é", b"\xc3\xa9", "text/plain; charset=utf-8"),
        ({"a": [1, None]}, b'{"a":[1,null]}', "application/json"),
        (MOMENT, b'"2020-01-02T03:04:05Z"', "application/json"),
        (Decimal("1.10"), b'"1.10"', "application/json"),
        ([Colour.RED, Plain(1), Attributed(2)], b'["red",{"n":1},{"n":2}]', "application/json"),
        ({"m": Model(at=MOMENT)}, b'{"m":{"at":"2020-01-02T03:04:05Z"}}', "application/json"),
    ],
)
def test_the_default_encoding(payload, body, content_type):
    assert JsonCodec().encode(payload, None) == (body, Format(content_type))


def circular():
    payload = ["s3cret"]
    payload.append(payload)
    return payload


@pytest.mark.parametrize("odd", [{"s3cret": object()}, "s3cret\ud800", circular()], ids=type)
async def test_one_odd_value_raises_for_its_own_call_only(odd):
    sink = FakeHandler(codec=JsonCodec())
    async with make_sender(sink) as sender:
        sender.enqueue({"id": UUID(int=1), "at": MOMENT}, "orders")
        with pytest.raises(EncodeError, match="convert it first") as raised:
            sender.enqueue(odd, "orders")
        sender.enqueue({"price": Decimal("9.99")}, "orders")
    assert "s3cret" not in repr(raised.value)
    assert list(map(json.loads, sink.payloads)) == [
        {"id": "00000000-0000-0000-0000-000000000001", "at": "2020-01-02T03:04:05Z"},
        {"price": "9.99"},
    ]


async def test_encoding_takes_a_snapshot_and_gives_the_size():
    sink, event, buffer = FakeHandler(codec=JsonCodec()), {"n": 1}, bytearray(b"ab")
    async with make_sender(sink) as sender:
        sender.enqueue_many([event, buffer], "orders")
        event["n"], buffer[:] = 2, b"changed"
        assert sender.stats().pending_bytes == 9
    assert sink.payloads == [b'{"n":1}', b"ab"]


@pytest.mark.parametrize(
    ("codec", "name", "unpack"),
    [(GzipCodec, "gzip", gzip.decompress), (ZstdCodec, "zstd", zstandard.decompress)],
)
def test_compression_wraps_a_codec(codec, name, unpack):
    body, body_format = codec(JsonCodec()).encode(["again"] * 1000, None)
    assert len(body) < 200
    assert json.loads(unpack(body)) == ["again"] * 1000
    assert body_format == Format("application/json", name)


@pytest.mark.parametrize("codec", [GzipCodec, ZstdCodec])
def test_a_wrong_level_is_refused(codec):
    with pytest.raises(ConfigurationError, match="level=99"):
        codec(level=99)
