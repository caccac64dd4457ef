"""Set up, then run pytest with these arguments; with none, run every test in parallel."""

import sys

import environment
import servers

environment.prepare("test")
servers.install()
arguments = sys.argv[1:] or environment.IN_PARALLEL
environment.run(environment.PYTHON, "-m", "pytest", *arguments, cwd=environment.ROOT)
