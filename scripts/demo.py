"""Set up, then run examples/demo.py with these arguments."""

import sys

import environment

environment.prepare("demo")
environment.run(environment.PYTHON, environment.ROOT / "examples/demo.py", *sys.argv[1:])
