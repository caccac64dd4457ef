"""What every command shares: its options, its configuration and its event loop."""

import asyncio
import inspect
import math
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import click

from ..queues import DEFAULT_URL, Unsupported
from .config import Config
from .exits import EXPLANATION

F = TypeVar("F", bound=Callable[..., Any])

HELP = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
ARGUMENTS = "arguments"  # as typed; in the context's `obj`, beside the shared options

_SHARED: dict[tuple[str, ...], dict[str, Any]] = {
    ("--url",): {"metavar": "URL", "help": f"The queue.  [BATCHSENDER_URL; {DEFAULT_URL}]"},
    ("--channel", "channels"): {
        "metavar": "NAME",
        "multiple": True,
        "help": "A channel; may be repeated.  [BATCHSENDER_CHANNEL]",
    },
    ("--prefix",): {"help": "Goes before each channel's name.  [BATCHSENDER_PREFIX]"},
    ("-c", "--config", "path"): {"metavar": "FILE", "help": "A TOML file.  [BATCHSENDER_CONFIG]"},
    ("--json", "as_json"): {"is_flag": True, "default": None, "help": "Print JSON."},
}


def shared_options(function: F) -> F:
    """They may stand before the command's name or after it."""

    def remember(context: click.Context, option: click.Parameter, value: object) -> None:
        if value not in (None, ()):
            context.obj[option.name] = value

    for names, details in reversed(_SHARED.items()):
        function = click.option(*names, expose_value=False, callback=remember, **details)(function)
    return function


def command(function: Callable[..., Any]) -> click.Command:
    """Make a command of a function, plain or async, that takes a Config first.

    It returns its exit code, or None.
    """

    @wraps(function)
    def invoke(**options: Any) -> Any:
        given = dict(click.get_current_context().obj)
        del given[ARGUMENTS]
        result = function(Config.gather(**given), **options)
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    made = click.command(epilog=EXPLANATION)(invoke)
    made.params += click.command()(shared_options(lambda: None)).params
    return made


class Seconds(click.FloatRange):
    name = "seconds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        seconds = super().convert(value, param, ctx)
        if not math.isfinite(seconds):
            self.fail(f"{value} is not a number of seconds.", param, ctx)
        return seconds


def without_a_list_of_channels(error: Unsupported) -> Unsupported:
    return Unsupported(f"{error}. On the command line, pass --channel for each")
