"""`work --reload`: the worker is a child process, replaced whenever its code changes."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator

from .._core.errors import needs_extra
from .exits import Exit
from .terminal import complain

with needs_extra("cli"):
    import watchfiles


def run_and_reload(arguments: list[str], config_path: str | None) -> Exit:
    """Until a signal comes, or the worker stops cleanly by itself."""
    child: subprocess.Popen[bytes] | None = None
    is_stopping = has_failed = False

    def stop(*_: object) -> None:
        nonlocal is_stopping
        is_stopping = True
        if child is not None:
            child.terminate()

    for name in {"SIGINT", "SIGTERM", "SIGHUP"} & set(dir(signal)):
        signal.signal(getattr(signal, name), stop)

    for changed in _changes(config_path):
        if child is not None and changed and not is_stopping:
            complain(f"{os.path.relpath(changed)} has changed; restarting the worker.")
            child.terminate()
            child.wait()
            child = None
        if is_stopping:
            break
        if child is None:  # only now that the watch has begun, so that no change is missed
            child, has_failed = _start(arguments), False
            if is_stopping:
                child.terminate()
        elif child.poll() == 0:
            break
        elif child.returncode is not None and not has_failed:
            has_failed = True
            complain("The worker has failed; it starts again when a file changes.")
    if child is not None:
        child.wait()
    return Exit.DONE


def _start(arguments: list[str]) -> "subprocess.Popen[bytes]":
    # -B, since cached bytecode misses an edit within the same second. Its own session, since it
    # would hear Ctrl-C from both the terminal and us, and take that for two.
    command = [sys.executable, "-B", "-P", "-m", "batchsender", *arguments]
    return subprocess.Popen(command, start_new_session=True)


def _changes(config_path: str | None) -> Iterator[str | None]:
    """A file that has changed, or None, several times a second."""
    is_python = watchfiles.PythonFilter()
    config = os.path.abspath(config_path) if config_path else None
    for changes in watchfiles.watch(
        os.getcwd(),
        *filter(None, [config]),
        watch_filter=None,  # with one, a busy queue's file in the folder would hide each timeout
        debounce=300,
        rust_timeout=100,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    ):
        paths = (path for kind, path in changes if is_python(kind, path) or path == config)
        yield next(paths, None)
