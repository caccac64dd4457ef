import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, Literal, NamedTuple, TypedDict
from uuid import UUID

import pydantic
import pytest

from batchsender import ConfigurationError, InvalidMessage

from .support import errors, work

pytestmark = pytest.mark.anyio

NOW = datetime(2030, 1, 2, 3, 4, 5, 6, tzinfo=UTC)


class Size(Enum):
    SMALL = "s"


class Customer(pydantic.BaseModel):
    name: str = pydantic.Field(alias="fullName")
    since: datetime
    note: str = "none"


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


@dataclass
class Order:
    number: int
    price: Decimal
    customer: Customer


@dataclass
class RushOrder(Order):
    by: date


@dataclass
class Note:
    text: str = ""


@dataclass(eq=False)
class Box:
    content: Any


class Point(NamedTuple):
    x: int


class Row(TypedDict):
    number: int


class Html(str):
    def __str__(self):
        return "not its value"


class Cents(int):
    pass


class Metres(float):
    pass


class Token(str):
    __hash__ = str.__hash__

    def __eq__(self, other):
        return self is other


CUSTOMER = Customer(fullName="Ada", since=NOW)


def taking(jobs, kind, received):
    async def take(value):
        received.append(value)

    if kind is not Any:
        take.__annotations__["value"] = kind
    return jobs.job(take)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Order, Order(1, Decimal("0.10"), CUSTOMER)),
        (list[Customer] | None, [CUSTOMER]),
        (datetime, NOW),
        (datetime, NOW.replace(tzinfo=None)),
        (timedelta, timedelta(days=1, microseconds=1)),
        (bytes, b"\x00\xff"),
        (UUID, UUID(int=7)),
        (Size, Size.SMALL),
        (set[int], {1, 2}),
        (dict[int, tuple[str, date]], {1: ("a", NOW.date())}),
        (int, 2**80),
        (Point, Point(1)),
        (Html, Html("a")),
        (Cents | None, Cents(1)),
        (str | None, None),
        (Any, {"a": [1, 2.5, None, "é"]}),
    ],
)
async def test_an_argument_comes_back_as_its_annotated_type(jobs, kind, value):
    received = []
    await taking(jobs, kind, received).dispatch(value)
    await work(jobs)
    assert [(type(each), each) for each in received] == [(type(value), value)]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (int, "1"),
        (int, True),
        (str, None),
        (str, NOW),
        (str, b"secret"),
        (float, float("nan")),
        (Literal["a"], "b"),
        (Order, {"number": 1}),
        (Order, RushOrder(1, Decimal(1), CUSTOMER, NOW.date())),
        (Customer, {"fullName": "secret", "since": "secret"}),
        (Login, Login(password="secret")),
        (Any, NOW),
        (Any, {1: "keys that would become text"}),
        (Any, object()),
        (dict, {"at": NOW}),
        (bytes, "text"),
        (list[bytes], ["text"]),
        (Size, "secret"),
        (list[Literal["a"]], ["secret"]),
        (Row, {"number": 1, "more": 2}),
        (Note, {"txet": "misspelled"}),
        (Box, Box(NOW)),
        (Any, Point(1)),
        (str, Token("secret")),
        (Html, 1),
        (int, Html("1")),
        (float, Metres("nan")),
    ],
)
async def test_an_argument_that_would_not_come_back_raises_at_dispatch(jobs, kind, value):
    with pytest.raises(InvalidMessage, match="argument 'value'") as raised:
        await taking(jobs, kind, []).dispatch(value)
    assert "secret" not in str(raised.value)
    assert await jobs.queue.channels() == []


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (Note, {"text": "a"}, Note("a")),
        (list[date], ("2030-01-02",), [NOW.date()]),
        (dict[int, Size], {"1": "s"}, {1: Size.SMALL}),
        (set[int], [1, 1], {1}),
        (Point, [1], Point(1)),
        (Customer, {"fullName": "Ada", "since": NOW.isoformat()}, CUSTOMER),
    ],
)
async def test_json_data_stands_for_a_type_that_it_fits(jobs, kind, value, expected):
    await taking(jobs, kind, received := []).dispatch(value)
    await work(jobs)
    assert received == [expected]


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (str, Html("a"), "a"),
        (int, Cents(1), 1),
        (float, Metres(1.5), 1.5),
        (Note, Note(Html("a")), Note("a")),
        (Any, {Html("a"): (Cents(1), Metres(1.5))}, {"a": [1, 1.5]}),
        (dict[int, set[str]], {Cents(1): {Html("a")}}, {1: {"a"}}),
    ],
)
async def test_a_subclass_arrives_as_its_plain_value(jobs, kind, value, expected):
    await taking(jobs, kind, received := []).dispatch(value)
    await work(jobs)
    assert [(type(each), each) for each in received] == [(type(expected), expected)]


async def test_every_kind_of_parameter_works(jobs):
    received = []

    @jobs.job
    def many(a: int, /, b: int = 2, *rest: date, self: int = 4, **more: date):
        received.append((a, b, rest, self, more))

    await many.dispatch(1)
    await many.dispatch(1, 3, NOW.date(), self=5, x=NOW.date())
    await work(jobs, concurrency=1)
    assert received == [(1, 2, (), 4, {}), (1, 3, (NOW.date(),), 5, {"x": NOW.date()})]


@pytest.mark.parametrize(("args", "kwargs"), [((), {}), ((1, 2), {}), ((1,), {"other": 2})])
async def test_a_call_that_does_not_fit_raises_at_dispatch(jobs, args, kwargs):
    with pytest.raises(InvalidMessage, match=r"missing|too many|unexpected"):
        await taking(jobs, int, []).dispatch(*args, **kwargs)


async def test_an_annotation_that_cannot_be_resolved_is_named(jobs):
    with pytest.raises(ConfigurationError, match="'Missing' is not defined"):
        await taking(jobs, "Missing", []).dispatch(1)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"args": {"value": "one"}}, "argument 'value': Expected `int`"),
        ({"args": {}}, "argument 'value' is missing"),
        ({"args": []}, "it is not a job"),
    ],
)
async def test_a_stored_job_that_cannot_run_is_set_aside_at_once_with_the_reason(
    jobs, change, reason
):
    name = taking(jobs, int, received := []).name
    stored = {"version": 1, "job": name, "args": {"value": 1}, "transaction_id": "t"}
    await jobs.queue.publish([{**stored, **change}, stored], "default")
    await work(jobs)
    [error] = await errors(jobs)
    assert reason in error
    assert received == [1]


def test_the_type_checker_sees_the_arguments(tmp_path):
    (tmp_path / "app.py").write_text(
        "from batchsender.jobs import PREVIOUS, Jobs, chain\n"
        "jobs = Jobs()\n"
        "@jobs.job(tries=3)\n"
        "async def mail(to: str, count: int) -> None: ...\n"
        "@jobs.job\n"
        "def convert(data: bytes) -> int: return 1\n"
        "async def main() -> None:\n"
        "    await chain(convert.bind(b''), convert.bind(), mail.bind('a', PREVIOUS)).dispatch()\n"
        "    await mail.dispatch('a', 'wrong')\n"
        "    mail.options(delay=1).dispatch_blocking(to='a')\n"
        "    convert.bind(1)\n"
        "    mail.options(dleay=1)\n"
    )
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "app.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    lines = {line.split(":")[1] for line in report.splitlines() if ": error:" in line}
    assert lines == {"9", "10", "11", "12"}, report
