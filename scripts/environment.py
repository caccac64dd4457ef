"""Makes the project's virtual environment. Runs on a bare Python, so the standard library only."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / f".venv-{sys.version_info.major}.{sys.version_info.minor}"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = BIN / "python"
# It is installed for the tests, so that they reach it through its entry point.
PLUGIN = ROOT / "examples" / "ironmq"
# These are pytest's options. Most tests wait for a server, so more workers than cores pay off.
IN_PARALLEL = ["-n", "4", "--dist", "loadfile", "--no-loadscope-reorder"]

# The tests start thousands of programs, and each would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def run(*command, **options):
    """Run a command, and end with its status if it fails."""
    status = subprocess.run([str(word) for word in command], **options).returncode
    if status:
        sys.exit(status)


def prepare(group):
    """Install the project, all of its extras and a dependency group, unless that is done."""
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"batchsender needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    projects = b"".join((folder / "pyproject.toml").read_bytes() for folder in (ROOT, PLUGIN))
    wanted = hashlib.sha256(projects + bytes(ROOT)).hexdigest()
    marker = VENV / f"installed-{group}"
    if marker.exists() and marker.read_text() == wanted:
        return
    print(f"Installing batchsender and its {group!r} dependencies in {VENV}", flush=True)
    if subprocess.run([sys.executable, "-m", "venv", str(VENV)]).returncode:
        sys.exit("Python could not make a virtual environment. On Debian, install python3-venv.")
    pip = (PYTHON, "-m", "pip", "install", "--quiet")
    run(*pip, "pip>=25.1")  # the first to know dependency groups
    plugin = ("--editable", PLUGIN) if group == "test" else ()
    run(*pip, "--editable", ".[all]", *plugin, "--group", group, cwd=ROOT)
    marker.write_text(wanted)
