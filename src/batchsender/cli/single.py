"""`show` and `delete`, which find one message by its id."""

import asyncio
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

import click

from ..queues import Envelope, Queue, State, Unsupported
from .commands import command
from .config import Config
from .exits import Exit
from .records import lines_of, record_of
from .subject import Subject
from .terminal import complain, counted, say, say_json

_DELETABLE: tuple[State, ...] = ("pending", "failed")

_arguments = click.argument("arguments", metavar="[MODULE:OBJECT] ID", nargs=-1, required=True)


class _Match(NamedTuple):
    channel: str
    state: State
    envelope: Envelope


@dataclass
class _Search:
    """Where a message is, and where the service could not look, with its reason."""

    matches: list[_Match] = field(default_factory=list)
    refusals: dict[tuple[str, State], str] = field(default_factory=dict)


@command
@_arguments
def show(config: Config, arguments: tuple[str, ...]) -> Exit:
    """Show all of one message, and leave it where it is.

    With no --channel, it searches every channel. `peek` shows the ids.

    \b
    Examples:
      batchsender show 8c1f0a6be2d94471a3c5-1.0
      batchsender show app:jobs 8c1f0a6be2d94471a3c5-1.0 --json
    """
    subject, message_id = _read(config, arguments)
    return asyncio.run(_show(subject, message_id, config.as_json))


async def _show(subject: Subject, message_id: str, as_json: bool) -> Exit:
    async with subject.opened() as queue:
        search = await _search(queue, await subject.channels(only_looks=True), message_id)
    if not search.matches:
        return _report_no_match(message_id, search.refusals)
    for number, (channel, state, envelope) in enumerate(search.matches):
        record = record_of(channel, state, envelope, queue.max_unpacked_bytes)
        if as_json:
            say_json(record)
            continue
        if number:
            say("")
        for line in lines_of(record):
            say(line)
    return Exit.DONE


@command
@_arguments
def delete(config: Config, arguments: tuple[str, ...]) -> Exit:
    """Delete one pending or failed message for good.

    With no --channel, it searches every channel, and deletes nothing if several have that id.

    \b
    Examples:
      batchsender delete 8c1f0a6be2d94471a3c5-1.0
      batchsender delete app:jobs 8c1f0a6be2d94471a3c5-1.0 --channel slow
    """
    subject, message_id = _read(config, arguments)
    return asyncio.run(_delete(subject, message_id, config.as_json))


async def _delete(subject: Subject, message_id: str, as_json: bool) -> Exit:
    async with subject.opened() as queue:
        search = await _search(queue, await subject.channels(), message_id)
        channels = list(dict.fromkeys(match.channel for match in search.matches))
        if len(channels) > 1:  # Another program's ids may repeat.
            raise click.UsageError(
                f"Several channels have that id ({', '.join(channels)}); pass --channel for one."
            )
        # A service may be able to delete where it cannot look.
        places = [(match.channel, match.state) for match in search.matches] or search.refusals
        deleted, refusals = await _delete_from(queue, list(places), message_id)
    if as_json:
        say_json({"deleted": [{"channel": c, "state": s, "count": n} for c, s, n in deleted]})
    else:
        for channel, state, count in deleted:
            say(f"Deleted {counted(count, f'{state} message')} from {channel}.")
    if not search.matches:
        hidden = {at: why for at, why in search.refusals.items() if at[1] == "in_progress"}
        return Exit.DONE if deleted else _report_no_match(message_id, refusals | hidden)
    if refusals:
        raise Unsupported(next(iter(refusals.values())))
    if len(deleted) < len(search.matches):
        complain(f"Error: a worker has taken {message_id}; it can be deleted if it comes back")
        return Exit.INCOMPLETE
    return Exit.DONE


async def _delete_from(
    queue: Queue, places: list[tuple[str, State]], message_id: str
) -> tuple[list[tuple[str, State, int]], dict[tuple[str, State], str]]:
    """It stops after the first channel that has the id. Return the counts and the refusals."""
    deleted: list[tuple[str, State, int]] = []
    refusals = {}
    for channel, state in places:
        if deleted and deleted[0][0] != channel:
            break
        try:
            if state in _DELETABLE and (count := await queue.delete(channel, state, message_id)):
                deleted.append((channel, state, count))
        except Unsupported as error:
            refusals[channel, state] = str(error)
    return deleted, refusals


def _read(config: Config, arguments: tuple[str, ...]) -> tuple[Subject, str]:
    *targets, message_id = arguments
    if len(targets) > 1 or (targets and ":" not in targets[0]) or not message_id:
        raise click.UsageError("Give one id, after the MODULE:OBJECT if there is one.")
    return Subject(config, targets[0] if targets else None), message_id


async def _search(queue: Queue, channels: list[str], message_id: str) -> _Search:
    search = _Search()
    for channel in channels:
        for state in get_args(State):
            try:
                if envelope := await queue.find(channel, state, message_id):
                    search.matches.append(_Match(channel, state, envelope))
            except Unsupported as error:
                search.refusals[channel, state] = str(error)
    return search


def _report_no_match(message_id: str, refusals: dict[tuple[str, State], str]) -> Exit:
    if not refusals:
        complain(f"Error: no message has the id {message_id}")
        return Exit.INCOMPLETE
    complain(f"Error: {message_id} was not found, but it may be among those out of reach:")
    reasons = {(state, reason): None for (_, state), reason in refusals.items()}
    complain(*(f"  {state.replace('_', ' ')}: {reason}" for state, reason in reasons))
    return Exit.UNSUPPORTED
