"""`retry`, `purge`, `restart` and `migrate`, which change a queue."""

import asyncio
import sys
from contextlib import suppress

import click

from .._core.errors import BatchSenderError
from ..queues import Queue
from .commands import command
from .config import Config
from .exits import Exit
from .subject import Subject, target_argument
from .target import could_be_a_target
from .terminal import complain, counted, safe, say, say_json

USUAL_LIMIT = 100


@command
@click.argument("ids", metavar="[MODULE:OBJECT] [ID]...", nargs=-1)
@click.option(
    "--limit", type=click.IntRange(1), help=f"At most this many in all (default: {USUAL_LIMIT})."
)
@click.option("--all", "everything", is_flag=True, help="Every failed message.")
def retry(config: Config, ids: tuple[str, ...], limit: int | None, everything: bool) -> Exit:
    """Make failed messages pending again, with all their tries.

    With no --channel, it acts on every channel. `peek --failed` shows the ids.

    \b
    Examples:
      batchsender retry
      batchsender retry app:jobs --all
      batchsender retry 8c1f0a6be2d94471a3c5-1.0 8c1f0a6be2d94471a3c5-1.7
      batchsender retry --all --channel orders --url sqlite:///spool.db
    """
    target = None
    if ids and _is_a_target(config, ids[0], takes_ids=not everything and limit is None):
        target, ids = ids[0], ids[1:]
    if bool(ids) + everything + (limit is not None) > 1:
        raise click.UsageError("Give only one of ids, --limit and --all.")
    limit = None if ids or everything else limit or USUAL_LIMIT
    return asyncio.run(_retry(config, Subject(config, target), ids, limit))


def _is_a_target(config: Config, first: str, *, takes_ids: bool) -> bool:
    """Another program's id may look like MODULE:OBJECT, so a failed message comes first."""
    if not takes_ids:
        return ":" in first
    return could_be_a_target(first) and not asyncio.run(_has_failed(config, first))


async def _has_failed(config: Config, message_id: str) -> bool:
    with suppress(BatchSenderError):  # Without its target, the configuration may name no queue.
        subject = Subject(config, None)
        async with subject.opened() as queue:
            for channel in await subject.channels():
                if await queue.find(channel, "failed", message_id):
                    return True
    return False


async def _retry(config: Config, subject: Subject, ids: tuple[str, ...], limit: int | None) -> Exit:
    retried: dict[str, int] = {}
    unknown = dict.fromkeys(ids)
    async with subject.opened() as queue:
        for channel in await subject.channels():
            room = None if limit is None else limit - sum(retried.values())
            if found := await queue.retry(channel, ids or None, limit=room):
                retried[channel] = len(found)
            for message_id in found if ids else ():
                unknown.pop(message_id, None)
        left = sum((await _count_failed(subject)).values())
    if config.as_json:
        say_json({"retried": retried, "still_failed": left, "unknown_ids": list(unknown)})
    else:
        say(f"Retried {_by_channel(retried)}." + f" Still failed: {left:,}." * bool(left))
    for message_id in unknown:
        complain(f"Error: no failed message has the id {message_id}")
    return Exit.INCOMPLETE if unknown else Exit.DONE


@command
@target_argument
@click.option("--failed", is_flag=True, help="Required: only failed messages can be purged.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask. Required with no terminal.")
def purge(config: Config, target: str | None, failed: bool, yes: bool) -> Exit:
    """Delete failed messages for good, after asking.

    With no --channel, it acts on every channel.

    \b
    Examples:
      batchsender purge app:jobs --failed
      batchsender purge --failed --channel orders --yes
    """
    if not failed:
        raise click.UsageError("Pass --failed: only failed messages can be purged.")
    subject = Subject(config, target)
    agreed: dict[str, int] | None = None if yes else {}
    # The question is asked outside the event loop, where Ctrl-C can end it.
    while True:
        counts, were_purged = asyncio.run(_purge_within(subject, agreed))
        if were_purged:
            break
        if not sys.stdin.isatty():
            raise click.UsageError(f"This would delete {_by_channel(counts)}; pass --yes to agree.")
        more = "More have failed meanwhile. " if agreed else ""
        if not click.confirm(safe(f"{more}Delete {_by_channel(counts)} for good?"), err=True):
            complain("Nothing was deleted.")
            return Exit.INCOMPLETE
        agreed = counts
    if config.as_json:
        say_json({"purged": counts})
    else:
        say(f"Deleted {_by_channel(counts)}.")
    return Exit.DONE


async def _purge_within(
    subject: Subject, agreed: dict[str, int] | None
) -> tuple[dict[str, int], bool]:
    """Only count them, if there are more than was agreed."""
    async with subject.opened() as queue:
        counts = await _count_failed(subject)
        if agreed is not None and any(counts[name] > agreed.get(name, 0) for name in counts):
            return counts, False
        return {name: await queue.purge_failed(name) for name in counts}, True


async def _count_failed(subject: Subject) -> dict[str, int]:
    queue, names = subject.queue, await subject.channels()
    return {name: count for name in names if (count := (await queue.length(name)).failed)}


def _by_channel(counts: dict[str, int]) -> str:
    each = ", ".join(f"{name}: {count:,}" for name, count in counts.items())
    return counted(sum(counts.values()), "failed message") + (f" ({each})" if each else "")


@command
@target_argument
def restart(config: Config, target: str | None) -> None:
    """Have every worker on the queue finish its work and exit.

    That is each worker with the same prefix, whatever its channels. A process manager then starts
    them again, with the new code.

    \b
    Examples:
      batchsender restart app:jobs
      git pull && batchsender restart -c production.toml
    """
    asyncio.run(_request_restart(Subject(config, target)))
    if config.as_json:
        say_json({"restart_requested": True})
    else:
        say("Every worker on the queue will finish its work and exit.")


async def _request_restart(subject: Subject) -> None:
    async with subject.opened() as queue:
        await queue.request_restart()


@command
@target_argument
@click.option("--print", "only_print", is_flag=True, help="Print the DDL, and connect to nothing.")
def migrate(config: Config, target: str | None, only_print: bool) -> None:
    """Create a SQL queue's tables, or print their DDL.

    \b
    Examples:
      batchsender migrate --url postgresql://app@localhost/shop
      batchsender migrate --url postgresql://app@localhost/shop --print > queue.sql
    """
    queue = Subject(config, target).queue
    ddl = queue.ddl()
    if not only_print:
        asyncio.run(_migrate(queue))
    if config.as_json:
        say_json({"ddl": ddl} if only_print else {"migrated": ddl is not None})
    elif ddl is None:
        complain(f"A {queue._connection.scheme} queue has no tables, and needs no migration.")
    elif only_print:
        for line in ddl.expandtabs(4).strip().split("\n"):
            say(line)
    else:
        say("The tables are ready.")


async def _migrate(queue: Queue) -> None:
    async with queue:
        await queue.migrate()
