"""The list of commands, and the one place where errors become words and exit codes."""

import os
import sys
from typing import Any

from .._core.errors import BatchSenderError, DestinationError, needs_extra

with needs_extra("cli"):
    import click

from ..queues import Unsupported
from .admin import migrate, purge, restart, retry
from .commands import ARGUMENTS, HELP, shared_options
from .dispatch import dispatch
from .exits import EXPLANATION, Exit
from .look import length, peek
from .send import send
from .single import delete, show
from .terminal import complain
from .work import work


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            # Or the flush at exit would complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return Exit.CLOSED_PIPE


@click.group(
    cls=_Commands,
    commands=[send, dispatch, length, peek, show, retry, delete, purge, work, restart, migrate],
    context_settings=HELP,
    epilog=EXPLANATION,
)
@shared_options
@click.version_option(package_name="batchsender")
def batchsender() -> None:
    """Send messages and jobs, look at queues, and run workers.

    \b
    Examples:
      batchsender send events.jsonl --channel clicks
      batchsender length --url redis://localhost
      batchsender peek --failed
      batchsender retry app:jobs --all
      batchsender work app:handle -c production.toml

    An option comes before its BATCHSENDER_* variable, and that before the TOML file.
    """


def run(arguments: list[str]) -> int:
    try:
        code = batchsender.main(
            arguments, "batchsender", standalone_mode=False, obj={ARGUMENTS: list(arguments)}
        )
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return Exit.MISUSE
    except click.Abort:
        return Exit.INTERRUPTED
    except click.UsageError as error:
        complain(f"Error: {error.format_message()}")
        if error.ctx is not None:
            complain(f"See '{error.ctx.command_path} --help'.")
        return Exit.MISUSE
    except (BatchSenderError, ModuleNotFoundError) as error:
        complain(f"Error: {error}")
        if isinstance(error, Unsupported):
            return Exit.UNSUPPORTED
        return Exit.UNREACHABLE if isinstance(error, DestinationError) else Exit.MISUSE
    return int(code or Exit.DONE)
