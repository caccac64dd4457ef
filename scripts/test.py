"""Set up, then run pytest with these arguments."""

import sys

import environment
import servers

environment.prepare("test")
servers.install()
environment.run(environment.PYTHON, "-m", "pytest", *sys.argv[1:], cwd=environment.ROOT)
