"""Set up, then run pytest with these arguments; with none, run every test in parallel."""

import sys

import environment
import servers

environment.prepare("test")
servers.install()
# Most tests wait for a server or a process, so more workers than cores pay off.
arguments = sys.argv[1:] or ["-n", "4", "--dist", "loadfile", "--no-loadscope-reorder"]
environment.run(environment.PYTHON, "-m", "pytest", *arguments, cwd=environment.ROOT)
