"""Set up, then run the fault campaign with these arguments."""

import sys

import environment
import servers

environment.prepare("test")
servers.install()
environment.run(environment.PYTHON, "-m", "campaign", *sys.argv[1:], cwd=environment.ROOT)
