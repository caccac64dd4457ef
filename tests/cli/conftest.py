import io
import logging
import os
import subprocess
import sys

import pytest

from batchsender.cli import main

from .support import Result

SOURCE = os.path.dirname(os.path.dirname(sys.modules["batchsender"].__file__))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", SOURCE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    sys.modules.pop("app", None)
    for name in ("app", "batchsender"):
        logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process."""

    def run(*arguments, stdin=b"", terminal=False):
        stream = io.TextIOWrapper(io.BytesIO(stdin))
        stream.isatty = lambda: terminal
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", stream)
            patch.setattr(logging.root, "handlers", [])
            code = main(list(map(str, arguments)))
        return Result(code, *capsys.readouterr())

    return run


@pytest.fixture
def start():
    """Starts a command in a process of its own."""
    processes = []

    def start(*arguments, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-m", "batchsender", *map(str, arguments)]
        processes.append(subprocess.Popen(command, text=True, **pipes | options))
        return processes[-1]

    yield start
    for process in processes:
        process.terminate()
        try:
            process.wait(10)
        finally:
            process.kill()


@pytest.fixture
def on_the_path(tmp_path_factory, monkeypatch):
    """Makes `batchsender` a program, as installing does."""
    program = tmp_path_factory.mktemp("bin") / "batchsender"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -P -m batchsender "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
    return program
