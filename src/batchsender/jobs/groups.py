"""What the members of a group carry, and what they leave for the one that finishes last."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from .._core.errors import InvalidMessage
from .wire import ChainPosition, SharedRest, Stage, Step, steps_of, takers_of

#: The first member carries the rest of the chain, and the last to finish reads every result.
LARGEST_GROUP = 1000
#: Up to this size every member carries the rest, in the form that every version of a worker reads.
SMALL_REST_BYTES = 1000
#: In place of a member's result, it says that the member has ended the chain.
ENDED = b""

_NO_RESULTS = msgspec.Raw(b"[]")


def without_empty_groups(stages: list[Stage]) -> list[Stage]:
    """An empty group has nothing to wait for, so the stage after it gets its `[]` now."""
    if [] not in stages:
        return stages
    return [
        _with_no_results(stage) if before == [] else stage
        for before, stage in zip([None, *stages], stages, strict=False)
        if stage != []
    ]


def _with_no_results(stage: Stage) -> Stage:
    filled = [step.given(_NO_RESULTS) for step in steps_of(stage)]
    return filled[0] if isinstance(stage, Step) else filled


def positions_of_members(position: ChainPosition, size: int) -> Iterator[ChainPosition]:
    if size > LARGEST_GROUP:
        raise InvalidMessage(f"a group has at most {LARGEST_GROUP} jobs; give each more to do")
    first = others = rest = position.rest
    if isinstance(rest, list) and len(msgspec.json.encode(rest)) > SMALL_REST_BYTES:
        others = SharedRest(len(rest), takers_of(rest[0]))
        first = replace(others, stages=rest)
    for number in range(size):
        yield replace(position, rest=others if number else first, member=(number, size))


class _ResultAndRest(NamedTuple):
    """What the first member leaves, if the rest is shared. Both are JSON."""

    result: bytes
    stages: bytes


def entry_for(result: bytes, rest: list[Stage] | SharedRest) -> bytes:
    """What a member leaves in the queue when it is done."""
    if isinstance(rest, list) or not rest.stages:
        return result
    return msgspec.msgpack.encode(_ResultAndRest(result, msgspec.json.encode(rest.stages)))


def read_entries(
    entries: list[bytes], rest: list[Stage] | SharedRest
) -> tuple[list[bytes], list[Stage]]:
    """The members' results, and the stages that follow the group."""
    if isinstance(rest, list):
        return entries, rest
    try:
        result, stages = msgspec.msgpack.decode(entries[0], type=_ResultAndRest)
        return [result, *entries[1:]], msgspec.json.decode(stages, type=list[Stage])
    except ValueError:
        raise InvalidMessage("the rest of it is not with its group's first result") from None
