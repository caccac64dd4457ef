"""The `batchsender` command. It needs the `cli` extra."""

import sys
from collections.abc import Sequence

from .exits import Exit

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, by default the one in `sys.argv`, and return its exit code."""
    try:
        from .app import run
    except ModuleNotFoundError as error:
        print(f"Error: {error}", file=sys.stderr)
        return Exit.MISUSE
    return run(list(sys.argv[1:] if arguments is None else arguments))
