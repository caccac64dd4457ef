import subprocess
import sys
from datetime import date
from itertools import count

import anyio
import pytest

from batchsender import ConfigurationError, InvalidMessage
from batchsender.jobs import PREVIOUS, Failure, Jobs, chain, chains, current_job, group
from batchsender.queues import Unsupported

from .support import errors, work

pytestmark = pytest.mark.anyio


class Steps:
    def __init__(self, jobs):
        self.ran, self.is_broken = [], True

        @jobs.job(name="note")
        async def note(word: str) -> str:
            self.ran.append(word)
            return word.upper()

        @jobs.job(name="fragile", tries=2, channel="slow")
        def fragile(word: str) -> str:
            if self.is_broken:
                raise ValueError("broken")
            return f"{word}!"

        @jobs.job(name="alert")
        async def alert(failure: Failure) -> None:
            assert current_job().failure == failure
            self.ran.append(failure)

        @jobs.job(name="collect")
        async def collect(words: list[str]) -> None:
            self.ran.append(words)

        @jobs.job(name="stop")
        async def stop() -> str:
            current_job().end_chain()
            return ""

        self.note, self.fragile, self.alert = note, fragile, alert
        self.collect, self.stop = collect, stop


@pytest.fixture
def steps(jobs):
    return Steps(jobs)


async def test_steps_run_in_order_and_take_a_result_only_where_one_is_left_open(jobs, steps):
    steps.is_broken, note = False, steps.note
    inner = chain(steps.fragile.bind(), note.bind(PREVIOUS))
    await chain(note.bind("a"), inner, note.bind("z")).dispatch()
    await work(jobs)
    assert steps.ran == ["a", "A!", "z"]


async def test_a_result_arrives_as_the_type_that_the_next_step_names(jobs):
    ran = []

    @jobs.job
    async def take(label: str, day: date):
        ran.append((label, day))

    await chain(jobs.job(lambda: date(2030, 1, 2), name="give").bind(), take.bind("x")).dispatch()
    await work(jobs)
    assert ran == [("x", date(2030, 1, 2))]


async def test_a_result_that_nobody_takes_need_not_be_json(jobs, steps):
    await chain(jobs.job(lambda: object(), name="odd").bind(), steps.note.bind("z")).dispatch()
    await work(jobs)
    assert steps.ran == ["z"]


async def test_a_result_that_does_not_fit_stops_the_chain_with_the_reason(jobs, steps):
    await chain(jobs.job(lambda: 1, name="one").bind(), steps.note.bind()).dispatch()
    await work(jobs)
    [error] = await errors(jobs)
    assert error.startswith("step 1 of 2, one: it ran, but its chain cannot go on: job 'note'")


async def test_a_step_can_end_the_chain(jobs, steps):
    alert = steps.alert.bind()
    await chain(steps.stop.bind(), steps.note.bind("z"), on_failure=alert).dispatch()
    await work(jobs)
    assert (steps.ran, await errors(jobs)) == ([], [])


async def test_a_failure_stops_the_chain_is_told_and_a_retry_resumes_there(jobs, steps):
    parts = steps.note.bind("a"), steps.fragile.bind(), steps.note.bind()
    chain_id = await chain(*parts, on_failure=steps.alert.bind()).dispatch()
    await work(jobs)
    error = "failed 2 attempt(s); last error: ValueError: broken"
    assert steps.ran == ["a", Failure(2, "fragile", f"{chain_id}-2", error)]
    [stored] = await errors(jobs, "slow")
    assert stored.startswith(f"step 2 of 3, fragile: {error}\nTraceback")

    steps.is_broken = False
    await jobs.queue.retry("slow", [steps.ran[1].id])
    await work(jobs)
    assert steps.ran[2:] == ["A!"]


async def test_a_step_that_expires_is_a_failure_too(jobs, steps):
    await chain(steps.note.bind("a").options(ttl=0.01), on_failure=steps.alert.bind()).dispatch()
    await anyio.sleep(0.02)
    await work(jobs)
    assert [failure.error for failure in steps.ran] == ["its time to live ran out"]


async def test_a_chain_that_could_not_run_is_refused_whole(jobs, steps):
    with pytest.raises(InvalidMessage, match="argument 'word' is missing"):
        await chain(steps.note.bind(), steps.note.bind("a")).dispatch()
    with pytest.raises(ConfigurationError, match=r"job\.bind"):
        chain(steps.note.bind("a"), steps.note)
    assert await jobs.queue.channels() == []


async def test_a_job_waits_for_its_whole_group_and_gets_the_results_in_order(jobs, steps):
    members = group(steps.fragile.bind(), *(steps.note.bind(word) for word in "bc"))
    await chain(steps.note.bind("a"), members, steps.collect.bind()).dispatch()
    await work(jobs)
    assert sorted(steps.ran) == ["a", "b", "c"]

    steps.is_broken = False
    await jobs.queue.retry("slow")
    await work(jobs)
    assert steps.ran[3:] == [["A!", "B", "C"]]


async def test_a_member_can_end_the_chain_of_its_group(jobs, steps):
    await chain(group(steps.stop.bind(), steps.note.bind("a")), steps.collect.bind()).dispatch()
    await work(jobs)
    assert steps.ran == ["a"]


async def test_waiting_for_a_group_is_refused_where_it_is_not_atomic(tmp_path):
    steps = Steps(Jobs(f"file://{tmp_path}"))
    with pytest.raises(Unsupported, match="atomically"):
        await chain(group(steps.note.bind("a")), steps.collect.bind()).dispatch()


async def test_with_sync_a_chain_runs_at_once_and_tells_of_its_failure_once():
    steps = Steps(Jobs("sync://"))
    members = group(steps.note.bind("a"), steps.note.bind("b"))
    parts = members, steps.collect.bind(), steps.fragile.bind("x"), steps.note.bind("z")
    with pytest.raises(ValueError, match="broken"):
        await chain(*parts, on_failure=steps.alert.bind()).dispatch()
    assert steps.ran[:3] == ["a", "b", ["A", "B"]]
    assert [(failure.step, failure.error) for failure in steps.ran[3:]] == [
        (3, "ValueError: broken")
    ]


async def test_a_job_of_format_1_still_runs(jobs, steps):
    stored = {
        "version": 1,
        "job": "note",
        "args": {"word": "a"},
        "transaction_id": "t",
        "tries": 2,
        "timeout": 5.0,
        "chain": {
            "id": "c",
            "step": 1,
            "rest": [
                [{"job": "note", "takes": "word", "options": {"priority": 1}}],
                {"job": "collect", "takes": "words"},
                {"job": "fragile", "args": {"word": "x"}, "options": {"channel": "slow"}},
            ],
            "on_failure": {"job": "alert", "takes": "failure"},
        },
    }
    await jobs.queue.publish([stored], "default")
    await work(jobs)
    assert (steps.ran[:3], steps.ran[3].step) == (["a", "A", ["A"]], 4)


APP = """
import asyncio, os, sys
from batchsender.jobs import Jobs, chain
from batchsender.queues import Queue, WorkerSettings

jobs = Jobs()

@jobs.job
async def step(number: int):
    print(number, flush=True)

async def die(*args, **options):
    os.kill(os.getpid(), 9)

if sys.argv[1] == "dispatch":
    chain(*(step.bind(number) for number in range(3))).dispatch_blocking()
else:
    if sys.argv[1] == "before the next is stored":
        Queue.send_batch = die
    elif sys.argv[1] == "before the acknowledgement":
        Queue.acknowledge = die
    asyncio.run(jobs.worker(WorkerSettings(lease=0.2, max_idle=0.5)).run())
"""


@pytest.mark.parametrize("moment", ["before the next is stored", "before the acknowledgement"])
def test_a_crash_between_steps_loses_none(tmp_path, moment):
    (tmp_path / "app.py").write_text(APP)
    results = [
        subprocess.run([sys.executable, "app.py", mode], cwd=tmp_path, capture_output=True)
        for mode in ("dispatch", moment, "to the end")
    ]
    assert [each.returncode for each in results] == [0, -9, 0]
    assert set(b"".join(each.stdout for each in results).split()) == {b"0", b"1", b"2"}


def chain_to_a_queue_that_is_down(monkeypatch, *, for_writes):
    """Return the jobs, the chain, and what has run."""
    jobs, ran = Jobs("memory://", queues={"far": "memory://"}, dispatch_timeout=0.05), []
    far, writes = jobs.queues["far"], count()
    send_batch = far.send_batch

    async def refuse(messages, channel):
        if next(writes) < for_writes:
            await anyio.sleep(1)
        return await send_batch(messages, channel)

    monkeypatch.setattr(far, "send_batch", refuse)
    charge = jobs.job(lambda: ran.append("charged"), name="charge", tries=1)
    ship = jobs.job(lambda: None, name="ship", queue="far")
    return jobs, chain(charge.bind(), ship.bind()), ran


async def test_a_step_does_not_run_again_because_the_next_is_slow_to_be_stored(monkeypatch):
    jobs, steps, ran = chain_to_a_queue_that_is_down(monkeypatch, for_writes=1)
    await steps.dispatch()
    await work(jobs)
    jobs.close()
    assert (ran, (await jobs.queues["far"].length("default")).pending) == (["charged"], 1)


async def test_a_step_whose_next_is_never_stored_runs_no_more_than_its_tries(monkeypatch):
    monkeypatch.setattr(chains, "STORING_SECONDS", 0)
    jobs, steps, ran = chain_to_a_queue_that_is_down(monkeypatch, for_writes=20)
    await steps.dispatch()
    await work(jobs)
    jobs.close()
    assert ran == ["charged"]
    assert "it ran, but its chain could not go on" in (await errors(jobs))[0]


async def test_a_stored_chain_cannot_reach_any_channel_of_another_queue():
    jobs = Jobs("memory://", queues={"far": "memory://"})
    jobs.job(lambda: None, name="first")
    rest = [{"job": "first", "options": {"queue": "far", "channel": "payments"}}]
    stored = {"version": 1, "job": "first", "args": {}, "transaction_id": "t"}
    await jobs.queue.publish([{**stored, "chain": {"id": "c", "step": 1, "rest": rest}}], "default")
    await work(jobs)
    jobs.close()
    assert await jobs.queues["far"].channels() == []
    assert "channel 'payments'" in (await errors(jobs))[0]


async def test_with_sync_a_long_chain_runs_to_its_end():
    steps = Steps(Jobs("sync://"))
    await chain(*[steps.note.bind("a")] * 500).dispatch()
    assert len(steps.ran) == 500


async def test_with_sync_a_result_that_does_not_fit_is_a_failure_too():
    steps = Steps(jobs := Jobs("sync://"))
    parts = jobs.job(lambda: 1, name="one").bind(), steps.note.bind()
    with pytest.raises(InvalidMessage, match="argument 'word'"):
        await chain(*parts, on_failure=steps.alert.bind()).dispatch()
    assert [failure.job for failure in steps.ran] == ["one"]


async def test_a_members_result_that_would_arrive_changed_stops_the_chain(jobs, steps):
    member = jobs.job(lambda: b"bytes", name="read").bind()
    await chain(group(member), steps.collect.bind()).dispatch()
    await work(jobs)
    assert steps.ran == []
    assert "would not come back equal" in (await errors(jobs))[0]


async def test_the_results_of_a_group_can_fill_a_tuple(jobs, steps):
    @jobs.job
    async def take(pair: tuple[date, str]):
        steps.ran.append(pair)

    members = jobs.job(lambda: date(2030, 1, 2), name="day").bind(), steps.note.bind("a")
    await chain(group(*members), take.bind()).dispatch()
    await work(jobs)
    assert steps.ran == ["a", (date(2030, 1, 2), "A")]
