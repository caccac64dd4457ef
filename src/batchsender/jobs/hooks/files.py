"""Puts a job's output in a file."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import lock_descriptor

from ..._core.errors import ConfigurationError
from ..._core.message import printable
from ..context import RunningJob
from ..hook_set import Hook
from .when import Limited, When


def write_output(path: str | os.PathLike[str], *, when: When = "always") -> Hook:
    """Return a hook that replaces a file with the job's output.

    A reader sees the old text or the new, never a part.
    """
    file = _checked(path)

    def write(job: RunningJob) -> None:
        target = file.resolve()  # a symbolic link stays one
        if target.exists() and not target.is_file():
            raise ConfigurationError(f"{file} is no ordinary file; use append_output for it")
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{os.urandom(8).hex()}.tmp")
        try:
            with draft.open("xb") as stream:
                with suppress(FileNotFoundError):
                    shutil.copymode(target, draft)
                stream.write(printable(job.output).encode())
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    return Limited(write, when)


def append_output(path: str | os.PathLike[str], *, when: When = "always") -> Hook:
    """Return a hook that appends the job's output to a file, whole and ending in a line break."""
    file = _checked(path)

    def append(job: RunningJob) -> None:
        if job.output:
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("ab") as stream:
                # A long text may take several writes.
                lock_descriptor(stream.fileno(), poll_interval=0.005)
                stream.write(printable(job.output).removesuffix("\n").encode() + b"\n")

    return Limited(append, when)


def _checked(path: str | os.PathLike[str]) -> Path:
    """Absolute, since a job may change the working directory."""
    if not isinstance(path, str | os.PathLike) or os.path.isdir(Path(path)):
        raise ConfigurationError(f"{path!r} is not the path of a file; give one such as 'out.log'")
    return Path(path).absolute()
