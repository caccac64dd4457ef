"""Typed channels: what type checkers see, and what a handler gets."""

import dataclasses
import enum
import os
import re
import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal
from typing import TypedDict
from uuid import UUID

import attrs
import msgspec
import pydantic
import pytest

from batchsender import (
    BlockingSender,
    ConfigurationError,
    EncodeError,
    GlobalMessageHandler,
    GzipCodec,
    HandlerWrapper,
    InvalidMessage,
    JsonCodec,
    Message,
)
from batchsender.queues import Worker, WorkerSettings, open_queue
from batchsender.testing import FakeHandler

from .support.helpers import backends, make_sender, payloads
from .test_docs import ROOT

pytestmark = [pytest.mark.anyio, backends("asyncio")]

NOON = datetime(2026, 1, 2, 12, tzinfo=UTC)


class Color(enum.StrEnum):
    RED = "red"


@dataclasses.dataclass
class Click:
    at: datetime


@dataclasses.dataclass
class DoubleClick(Click):
    gap: float = 0


class Sale(msgspec.Struct):
    price: Decimal
    buyer: UUID
    clicks: tuple[Click, ...]


@attrs.define
class Paint:
    color: Color


class Signup(pydantic.BaseModel, strict=True):
    signed_at: datetime | None = pydantic.Field(None, alias="signedAt")


class Row(TypedDict):
    at: datetime


VALUES = [
    (Click, Click(NOON)),
    (Sale, Sale(Decimal("1.10"), UUID(int=7), (Click(NOON),))),
    (Paint, Paint(Color.RED)),
    (Signup, Signup(signedAt=NOON)),
    (Signup, Signup()),
    (Row, {"at": NOON}),
    (list[Signup], [Signup(signedAt=NOON)]),
    (Color, Color.RED),
    (bytes, b"\xff"),
    (str, "text"),
]
each_value = pytest.mark.parametrize(("kind", "value"), VALUES, ids=lambda each: str(each)[:24])


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "events.db"


async def leave_behind(spool, value):
    down = FakeHandler()
    down.raise_error(times=None)
    sender = make_sender(down, spool=spool)
    await sender.start()
    await sender.put(value, "events")
    await sender.aclose(0)


@each_value
async def test_a_handler_gets_the_same_type_with_a_spool_and_after_a_restart(
    sink, spool, kind, value
):
    await leave_behind(spool, value)
    sender = make_sender(sink, spool=spool)
    events = sender.channel("events", kind)
    async with sender:
        await events.send(value)
    assert sink.payloads == [value, value]
    assert {type(payload) for payload in sink.payloads} == {type(value)}


async def test_a_type_that_is_given_after_the_start_holds_for_what_was_stored(spool):
    await leave_behind(spool, Click(NOON))
    sink = FakeHandler()
    sink.raise_error(times=None)
    async with make_sender(sink, spool=spool) as sender:
        await sender.flush(0.05)
        sender.channel("events", Click)
        sink.recover()
    assert sink.payloads == [Click(NOON)]


@pytest.mark.parametrize("wrap", [lambda handler: handler, HandlerWrapper])
async def test_a_handlers_annotation_gives_the_type_too(spool, wrap):
    async def ship(messages: "list[Message[Click]]"):
        seen.extend(payloads(messages))

    seen = []
    await leave_behind(spool, Click(NOON))
    async with make_sender(wrap(GlobalMessageHandler(ship)), spool=spool):
        pass
    assert seen == [Click(NOON)]


async def test_a_stored_message_that_no_longer_fits_is_given_up_without_being_quoted(
    sink, dead_letters, spool
):
    await leave_behind(spool, {"color": "secret"})
    sender = make_sender(sink, spool=spool, on_failure=dead_letters)
    sender.channel("events", Paint)
    async with sender:
        assert await sender.wait_for_idle(10)
    [letter] = dead_letters.messages
    assert "is not a Paint" in letter.last_error
    assert "secret" not in letter.last_error


@each_value
@pytest.mark.parametrize("codec", [JsonCodec(), GzipCodec()], ids=["plain", "gzip"])
async def test_a_worker_gives_its_handler_the_channels_type(sink, kind, value, codec):
    async with open_queue("memory://", codec=codec) as queue:
        await queue.publish([value], "events")
        worker = Worker(queue, WorkerSettings(max_idle=0))
        worker.add_message_handler(sink)
        worker.channel("events", kind)
        await worker.run()
    assert [(payload, type(payload)) for payload in sink.payloads] == [(value, type(value))]


async def test_a_worker_sets_aside_what_does_not_fit_its_handlers_annotation():
    async def handle(messages: list[Message[Click]]):
        seen.extend(payloads(messages))

    seen = []
    async with open_queue("memory://") as queue:
        await queue.publish([{"at": "soon"}, Click(NOON)], "events")
        worker = Worker(queue, WorkerSettings(max_idle=0))
        worker.add_message_handler(GlobalMessageHandler(handle))
        await worker.run()
        [failed] = await queue.peek("events", "failed")
    assert seen == [Click(NOON)]
    assert "is not a Click" in failed.last_error


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Click, DoubleClick(NOON)),
        (list[Click], [DoubleClick(NOON)]),
        (Login, Login(password="secret")),
        (Row, {"at": NOON, "extra": 1}),
    ],
)
async def test_a_payload_that_a_spool_would_change_is_refused(sink, spool, kind, value):
    async with make_sender(sink, spool=spool) as sender:
        with pytest.raises(EncodeError, match="would not come back equal"):
            sender.channel("events", kind).enqueue(value)


async def test_another_class_is_refused_by_every_way_in(sink):
    async with make_sender(sink) as sender:
        clicks = sender.channel("clicks", Click)
        for call in (clicks.enqueue, lambda each: clicks.enqueue_many([Click(NOON), each])):
            with pytest.raises(InvalidMessage, match="takes a Click, not a dict"):
                call({})
        for call in (clicks.put, clicks.send):
            with pytest.raises(InvalidMessage, match="takes a Click, not a dict"):
                await call({})
    assert not sink.batches


async def test_a_channel_has_one_type(sink):
    sender = make_sender(sink)
    sender.channel("clicks", Click)
    assert sender.channel("clicks", Click).name == "clicks"
    with pytest.raises(ConfigurationError, match="has the type Click already"):
        sender.channel("clicks", Sale)
    with pytest.raises(ConfigurationError, match="is a class, not a str"):
        sender.channel("views", "View")


async def test_a_blocking_sender_has_typed_channels(sink, spool):
    sender = BlockingSender(spool=spool)
    sender.add_message_handler(sink)
    clicks = sender.channel("clicks", Click)
    with sender:
        for call in (clicks.enqueue, clicks.put, clicks.send):
            call(Click(NOON), key="k")
    assert sink.payloads == [Click(NOON)] * 3


PROGRAM = """\
from dataclasses import dataclass
from batchsender import BlockingSender, GlobalMessageHandler, Message, QueueMessageSender

@dataclass
class Click:
    page: str

async def ship(messages: list[Message[Click]]) -> list[Message[Click]]:
    print(messages[0].payload.page)
    print(messages[0].payload.pgae)  # wrong
    return [messages[0].fail("later")]

def untyped(messages: list[Message]) -> None:
    print(messages[0].payload.anything)

async def main() -> None:
    sender = QueueMessageSender(on_failure=untyped)
    sender.add_message_handler(GlobalMessageHandler(ship))
    clicks = sender.channel("clicks", Click)
    clicks.enqueue(Click("/"), key="k")
    clicks.enqueue({"page": "/"})  # wrong
    clicks.enqueue_many(["/"])  # wrong
    await clicks.put(Click("/"))
    await clicks.put(1)  # wrong
    await clicks.send(None)  # wrong
    sender.broadcast(Click("/"), [clicks, "log"])
    blocking = BlockingSender().channel("clicks", Click)
    blocking.send(Click("/"))
    blocking.put("/")  # wrong
"""
CHECKERS = {
    "mypy": [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent"],
    "pyright": [ROOT / ".tools/node_modules/.bin/pyright", "--pythonpath", sys.executable],
}


@pytest.mark.parametrize("checker", CHECKERS)
async def test_type_checkers_find_the_wrong_lines_and_no_others(tmp_path, checker):
    (tmp_path / "program.py").write_text(PROGRAM)
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "src")}
    command = [*CHECKERS[checker], "program.py"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    found = set(map(int, re.findall(r"program\.py:(\d+).*error", result.stdout)))
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == {number for number, line in lines if "# wrong" in line}, result.stdout
