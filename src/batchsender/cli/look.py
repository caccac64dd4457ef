"""`length` and `peek`, which change nothing."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from itertools import product
from typing import TYPE_CHECKING

import click
import msgspec

from ..queues import Envelope, Length, Queue, State
from .commands import Seconds, command
from .config import Config
from .records import record_of, row_of, table_of
from .subject import Subject, target_argument
from .terminal import console, say, say_json, say_table, table

if TYPE_CHECKING:
    from rich.table import Table

PAGE = 500  # messages in memory at once

Lengths = dict[str, Length]
Rates = dict[str, tuple[float, float]]  # of pending and of failed


@command
@target_argument
@click.option("--watch", is_flag=True, help="Go on until Ctrl-C, and show the change per second.")
@click.option("--interval", type=Seconds(min=0.01), default=1, help="For --watch (default: 1).")
def length(config: Config, target: str | None, watch: bool, interval: float) -> None:
    """Count each channel's pending, in progress and failed messages.

    \b
    Examples:
      batchsender length
      batchsender length app:jobs
      batchsender length --url redis://localhost --watch
      batchsender length --channel orders --json
    """
    subject = Subject(config, target)
    if not watch:
        asyncio.run(_show_lengths(config, subject))
        return
    with suppress(KeyboardInterrupt):
        asyncio.run(_watch_lengths(config, subject, interval))


async def _show_lengths(config: Config, subject: Subject) -> None:
    async with subject.opened() as queue:
        lengths = {
            name: await queue.length(name) for name in await subject.channels(only_looks=True)
        }
    if config.as_json:
        say_json(lengths)
    elif lengths:
        say_table(_table_of_lengths(lengths))
    else:
        say("No messages.")


async def _watch_lengths(config: Config, subject: Subject, interval: float) -> None:
    readings = _readings(subject, interval)
    if config.as_json:
        async for lengths, _ in readings:
            say_json(lengths)
    elif not sys.stdout.isatty():
        async for reading in readings:
            say_table(_table_of_lengths(*reading))
            say("")
    else:
        screen = console()
        from rich.live import Live

        with Live(console=screen, auto_refresh=False) as view:
            async for reading in readings:
                view.update(_table_of_lengths(*reading), refresh=True)


async def _readings(subject: Subject, interval: float) -> AsyncIterator[tuple[Lengths, Rates]]:
    earlier: Lengths = {}
    earlier_at = None
    async with subject.opened() as queue:
        while True:
            # A channel that has just run empty may be listed no more.
            names = sorted({*earlier, *await subject.channels(only_looks=True)})
            lengths, now = {name: await queue.length(name) for name in names}, time.monotonic()
            rates: Rates = {}
            if earlier_at is not None:
                for name, new in lengths.items():
                    old, span = earlier.get(name, Length(0, 0, 0)), now - earlier_at
                    rates[name] = (
                        (new.pending - old.pending) / span,
                        (new.failed - old.failed) / span,
                    )
            yield lengths, rates
            earlier, earlier_at = lengths, now
            await asyncio.sleep(interval)


def _table_of_lengths(lengths: Lengths, rates: Rates | None = None) -> "Table":
    numbers = ["Pending", "In progress", "Failed"]
    numbers += [] if rates is None else ["Pending/s", "Failed/s"]
    rows = [
        [
            name,
            *("?" if count is None else f"{count:,}" for count in msgspec.structs.astuple(counts)),
            *(f"{rate:+,.1f}" for rate in (rates or {}).get(name, ())),
        ]
        for name, counts in lengths.items()
    ]
    return table(["Channel", *numbers], rows, right=numbers)


@command
@target_argument
@click.option("--pending", is_flag=True, help="Those that wait, which is the default.")
@click.option("--in-progress", is_flag=True, help="Those that a worker holds.")
@click.option("--failed", is_flag=True, help="Those that were set aside.")
@click.option(
    "--from", "start", type=click.IntRange(0), default=0, help="Skip this many (default: 0)."
)
@click.option(
    "--to", "stop", type=click.IntRange(0), help="Stop before this one (default: --from + 10)."
)
def peek(
    config: Config,
    target: str | None,
    pending: bool,
    in_progress: bool,
    failed: bool,
    start: int,
    stop: int | None,
) -> None:
    """Show messages, and leave them where they are.

    A job is shown with its arguments. `show` prints the traceback of its last error.
    --from and --to count within each channel and state. --json prints an object a line.

    \b
    Examples:
      batchsender peek
      batchsender peek app:jobs --failed
      batchsender peek --failed --channel orders --from 10 --to 20
      batchsender peek --pending --in-progress --json
    """
    stop = start + 10 if stop is None else stop
    if stop < start:
        raise click.UsageError(f"--to {stop} is before --from {start}.")
    asked: dict[State, bool] = {"pending": pending, "in_progress": in_progress, "failed": failed}
    states: list[State] = [state for state in asked if asked[state]] or ["pending"]
    asyncio.run(_peek(config, Subject(config, target), states, start, stop))


async def _peek(
    config: Config, subject: Subject, states: list[State], start: int, stop: int
) -> None:
    has_shown_any = False
    async with subject.opened() as queue:
        for channel, state in product(await subject.channels(only_looks=True), states):
            rows = []
            async for envelope in _page_through(queue, channel, state, start, stop):
                record = record_of(channel, state, envelope, queue.max_unpacked_bytes)
                if config.as_json:
                    say_json(record)
                else:
                    rows.append(row_of(record, envelope.body))
            if rows:
                if has_shown_any:
                    say("")
                say(f"{state.replace('_', ' ').capitalize()} in {channel}:")
                say_table(table_of(rows))
                has_shown_any = True
    if not (has_shown_any or config.as_json):
        kinds = " or ".join(states).replace("_", "-")
        say(f"No {kinds} messages{f' from {start} on' if start else ''}.")


async def _page_through(
    queue: Queue, channel: str, state: State, start: int, stop: int
) -> AsyncIterator[Envelope]:
    while page := await queue.peek(channel, state, start, min(stop, start + PAGE)):
        for envelope in page:
            yield envelope
        start += len(page)
