"""Groups that are empty, and groups with much to follow them."""

from contextlib import closing

import pytest

from batchsender.jobs import Jobs, chain, group

from .support import errors, stored, work
from .test_chains import Steps

pytestmark = pytest.mark.anyio

LONG = "x" * 2000


@pytest.fixture
def steps(jobs):
    return Steps(jobs)


async def test_an_empty_group_alone_stores_nothing(jobs, steps):
    alert = steps.alert.bind()
    ids = [await group().dispatch(), group().dispatch_blocking()]
    ids += [await chain(group(), group()).dispatch()]
    ids += [chain(group(), on_failure=alert).dispatch_blocking()]
    assert (len(set(ids)), await jobs.queue.channels()) == (4, [])


@pytest.mark.parametrize("url", ["memory://", "sync://", "file://{}"])
async def test_the_step_after_an_empty_group_gets_an_empty_list(url, tmp_path):
    with closing(Jobs(url.format(tmp_path))) as jobs:
        steps = Steps(jobs)
        collect, inner = steps.collect.bind(), chain(steps.note.bind("a"), group())
        await chain(group(), collect, inner, group(), collect, group()).dispatch()
        if not jobs.is_sync:
            await work(jobs)
    assert steps.ran == [[], "a", []]


async def test_an_empty_group_between_two_others_keeps_their_order(jobs, steps):
    notes, collects = group(*map(steps.note.bind, "ab")), group(*[steps.collect.bind()] * 2)
    await chain(notes, group(), collects).dispatch()
    await work(jobs)
    assert (sorted(steps.ran[:2]), steps.ran[2:]) == (["a", "b"], [[], []])


async def test_what_two_groups_store_grows_in_step_with_their_size(jobs, steps):
    async def bytes_for(size):
        members = group(*[steps.note.bind("a")] * size)
        await chain(members, members).dispatch()
        return sum(len(each.body) for each in await jobs.queue.lease("default", size))

    assert await bytes_for(1000) < 11 * await bytes_for(100)


@pytest.mark.parametrize("place", [0, 1, 2])
async def test_retrying_any_member_resumes_a_chain_that_only_one_carries(jobs, steps, place):
    members = [steps.note.bind("a"), steps.note.bind("a")]
    members.insert(place, steps.fragile.bind("b"))
    rest = steps.collect.bind(), steps.note.bind(LONG)
    await chain(group(*members), *rest, on_failure=steps.alert.bind()).dispatch()
    await work(jobs)
    assert [each.job for each in steps.ran if each != "a"] == ["fragile"]
    assert (await errors(jobs, "slow"))[0].startswith("step 1 of 3, fragile")

    steps.is_broken = False
    await jobs.queue.retry("slow")
    await work(jobs)
    assert steps.ran[3:] == [["b!" if number == place else "A" for number in range(3)], LONG]


@pytest.mark.parametrize("order", [1, -1])
async def test_any_member_can_end_a_chain_that_only_one_carries(jobs, steps, order):
    members = [steps.stop.bind(), steps.note.bind("a")][::order]
    await chain(group(*members), steps.note.bind(LONG)).dispatch()
    await work(jobs)
    assert (steps.ran, await errors(jobs)) == (["a"], [])


async def test_a_group_whose_members_each_carry_a_large_rest_still_runs(jobs, steps):
    rest = [{"job": "collect", "takes": "words"}, {"job": "note", "args": {"word": LONG}}]
    position = {"id": "c", "step": 1, "rest": rest}
    members = [
        {**stored("note", word="a"), "chain": {**position, "member": [n, 2]}} for n in (0, 1)
    ]
    await jobs.queue.publish(members, "default")
    await work(jobs)
    assert steps.ran == ["a", "a", ["A", "A"], LONG]
