"""`send`: from a file or a pipe to any destination."""

import asyncio
import inspect
import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO

import click

from .._core.binding import HandlerBinding
from .._core.errors import ConfigurationError
from .._core.handler import MessageHandler
from .._core.settings import check_name
from ..handlers.urls import SCHEMES, handler_at
from .commands import Seconds, command
from .config import Config, scheme_of
from .events import Events, Layout
from .exits import Exit
from .shipment import Shipment, Span, Summary
from .terminal import complain, console, counted, logging_to_stderr, say, say_json

DEFAULT_CHANNEL = "default"
# These keep no order, so one request at a time would only be slower.
KEEP_NO_ORDER = {"sqs", "azure"} | {name for name, each in SCHEMES.items() if not each.keeps_order}


@command
@click.argument("file", metavar="FILE|-")
@click.option("--key", metavar="FIELD", help="Each message's key. Write a.b for a nested field.")
@click.option("--items", metavar="FIELD", help="Send the items of this array in each object.")
@click.option(
    "--skip-bad", is_flag=True, help="Name each bad value and go on, instead of stopping."
)
@click.option(
    "--format",
    "layout",
    type=click.Choice(["lines", "array"]),
    help="Send each value whole, or each array's items. By default, the input's beginning tells.",
)
@click.option(
    "--timeout",
    type=Seconds(min=0, min_open=True),
    default=30,
    help="Give up once the destination has taken nothing for this long (default: 30).",
)
def send(
    config: Config,
    file: str,
    key: str | None,
    items: str | None,
    skip_bad: bool,
    layout: Layout | None,
    timeout: float,
) -> Exit:
    """Send JSON values, or the items of a JSON array, plain or gzipped.

    --url may also be an HTTP URL, kinesis://STREAM, kafka://HOST:PORT/TOPIC, firehose://STREAM,
    cloudwatch://GROUP:STREAM or sns://TOPIC_ARN. With no --channel, the channel is "default".
    It stops at a bad value. The summary says which lines were not sent; all others were.

    \b
    Examples:
      batchsender send events.jsonl --channel clicks
      batchsender send events.json --url kinesis://clicks --key user.id
      batchsender send cloudtrail.json.gz --items Records
      tail -f app.jsonl | batchsender send - --url https://example.com/ingest --skip-bad
    """
    if len(config.channels) > 1:
        raise click.UsageError("Several channels are set, and send takes one; pass --channel once.")
    for option, field in (("--key", key), ("--items", items)):
        if field == "":
            raise click.UsageError(f"{option} is empty; give it a field's name.")
    if items and layout:
        raise click.UsageError("--items already says where the events are; leave out --format.")
    handler, channel = _destination(config, next(iter(config.channels), DEFAULT_CHANNEL))
    HandlerBinding(handler).wrap(
        {}, channel, None, None
    )  # or a wrong channel would be blamed on line 1
    stream = _open(file)
    shipment = Shipment(
        Events(stream, layout, items_field=items, skip_bad=skip_bad),
        handler,
        channel,
        ordered=key is not None or _keeps_order(config.url),
        key_field=key,
        skip_bad=skip_bad,
        timeout=timeout,
    )
    with stream, _interrupting(shipment), logging_to_stderr("%(message)s"):
        with _progress_bar(stream) as on_progress:
            asyncio.run(shipment.run(on_progress))
        if config.as_json:
            say_json(shipment.summary())
        else:
            _say_summary(shipment.summary(), shipment.skipped_noun)
    return shipment.exit


def _keeps_order(url: str) -> bool:
    is_a_fifo_topic = url.removesuffix("/").endswith(".fifo")
    return is_a_fifo_topic or scheme_of(url) not in KEEP_NO_ORDER


def _destination(config: Config, channel: str) -> tuple[MessageHandler, str]:
    scheme, options = scheme_of(config.url), config.options
    if handler := handler_at(config.url, options):
        return handler, (config.prefix or "") + channel
    if scheme in ("http", "https"):
        from ..handlers.http import HttpHandler

        for name in options:
            check_name(name, list(inspect.signature(HttpHandler).parameters)[1:])
        return HttpHandler(config.url, **options), (config.prefix or "") + channel
    if scheme == "memory":
        complain("A memory queue ends with this command, so this only checks the input.")
    return config.open_queue(), channel


def _open(file: str) -> BinaryIO:
    """With no buffer, whose lock a waiting reader would hold when the program ends."""
    if file == "-":
        return getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
    try:
        return io.FileIO(file)
    except OSError as error:
        raise ConfigurationError(f"cannot read {file}: {error.strerror}") from None


@contextmanager
def _interrupting(shipment: Shipment) -> Iterator[None]:
    codes: dict[int, Exit] = {signal.SIGINT: Exit.INTERRUPTED, signal.SIGTERM: Exit.TERMINATED}
    earlier = {n: signal.signal(n, lambda n, _: shipment.interrupt(codes[n])) for n in codes}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


@contextmanager
def _progress_bar(stream: BinaryIO) -> Iterator[Callable[[int], None]]:
    if not sys.stderr.isatty() or stream.isatty():
        yield lambda sent: None
        return
    screen = console(stderr=True)
    from rich.progress import Progress

    size = os.fstat(stream.fileno()).st_size if stream.seekable() else None
    with Progress(console=screen, transient=True) as bar:
        update = partial(bar.update, bar.add_task("0 sent", total=size or None))
        yield lambda sent: update(description=f"{sent:,} sent", completed=size and stream.tell())


def _say_summary(summary: Summary, skipped_noun: str) -> None:
    say(f"Sent {counted(summary.sent)}.")
    if summary.skipped:
        say(f"Skipped {counted(summary.skipped, f'bad {skipped_noun}')}.")
    if summary.unknown:
        say(f"Perhaps sent, with no answer: {_in_words(summary.unknown, summary.unit)}.")
    if summary.not_sent:
        say(f"Not sent: {_in_words(summary.not_sent, summary.unit)}.")


def _in_words(spans: list[Span], unit: str) -> str:
    return ", ".join(
        f"{unit} {first}" if last == first else f"{unit}s {first} to {last or 'the end'}"
        for first, last in spans
    )
