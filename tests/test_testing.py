import pytest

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
