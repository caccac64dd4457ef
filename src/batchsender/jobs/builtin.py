"""The jobs that every Jobs has."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress

import anyio
from anyio.abc import Process
from anyio.streams.text import TextReceiveStream

from .._core.errors import BatchSenderError, ConfigurationError
from .context import JobRejected
from .output import Output, show

PREFIX = "batchsender."  # of their names, which leaves "echo" and "exec" free for a user's jobs
DRAIN_SECONDS = 1.0  # for a pipe that a daemon, which has left the program's group, holds open

Program = str | os.PathLike[str]

_WILL_NEVER_START = {errno.E2BIG, errno.EACCES, errno.ENOENT, errno.ENOEXEC}


class ProgramFailed(BatchSenderError):
    """The program that `exec` ran did not exit with 0."""


async def noop() -> None:
    """Do nothing, and succeed."""


async def echo(text: str) -> str:
    """Print the text, and return it."""
    show(f"{text}\n")
    return text


class Programs:
    """What `exec` may run. A message can only pick an entry, by its very spelling."""

    def __init__(self) -> None:
        self.allowed: dict[str, str] = {}  # each entry's absolute path, or its name for PATH

    def allow_only(self, programs: Iterable[Program]) -> None:
        if isinstance(programs, str) or not isinstance(programs, Iterable):
            raise ConfigurationError("programs must be a list, as in ['/usr/bin/pg_dump']")
        allowed = {}
        for program in programs:
            name = os.fspath(program) if isinstance(program, os.PathLike) else program
            if not (isinstance(name, str) and name and name.isprintable()):
                raise ConfigurationError(f"programs has {program!r}; give each as a name or a path")
            is_a_path = os.sep in name or isinstance(program, os.PathLike)
            allowed[name] = os.path.join(os.getcwd(), name) if is_a_path else name
        self.allowed = allowed

    async def exec(self, program: str, args: Sequence[str] = ()) -> str:
        """Run an allowed program with no shell, and return what it printed."""
        process = await self._start(program, args)
        output = Output()
        is_read = anyio.Event()
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_read, process, output, is_read)
                status = await process.wait()
                _kill_group(process)
                for _ in range(20):  # in steps, so that one stall of the loop cuts no output
                    with anyio.move_on_after(DRAIN_SECONDS / 20):
                        await is_read.wait()
                tasks.cancel_scope.cancel()
        finally:
            if process.returncode is None:
                _kill_group(process)
            with anyio.move_on_after(DRAIN_SECONDS, shield=True):
                await process.aclose()
        if status != 0:
            how = f"exited with status {status}" if status > 0 else f"died of signal {-status}"
            raise ProgramFailed(f"{program} {how}")
        return output.text

    async def _start(self, program: str, args: Sequence[str]) -> Process:
        path = self._find(program)
        if any("\0" in each for each in args):
            raise JobRejected(f"an argument for {program} holds a NUL, which no program can take")
        try:
            return await anyio.open_process(
                [path, *args],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.STDOUT,
                # BATCHSENDER_URL may hold the queue's password.
                env={n: v for n, v in os.environ.items() if not n.startswith("BATCHSENDER_")},
                # A group to kill as one, which a Ctrl-C that is meant for the worker misses.
                start_new_session=True,
            )
        except OSError as error:
            if error.errno in _WILL_NEVER_START:
                raise JobRejected(f"{program} cannot start: {error.strerror}") from None
            raise

    def _find(self, program: str) -> str:
        if program not in self.allowed:
            raise JobRejected(
                f"program {program[:100]!a} is not allowed; "
                "add it, spelled just so, to the worker's Jobs(programs=[...]), and retry"
            )
        # A "." in PATH would let any file in the working directory stand in for the program.
        folders = os.pathsep.join(filter(os.path.isabs, os.get_exec_path()))
        if (path := shutil.which(self.allowed[program], path=folders)) is None:
            raise JobRejected(f"{program} is missing or not executable; install it, and retry")
        return path


async def _read(process: Process, output: Output, is_read: anyio.Event) -> None:
    assert process.stdout is not None
    async for text in TextReceiveStream(process.stdout, errors="replace"):
        show(output.add(text))  # and on past the limit, or the program would block
    is_read.set()


def _kill_group(process: Process) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":  # It has no such groups.
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
