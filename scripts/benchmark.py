"""Set up, then run the benchmarks with these arguments."""

import sys

import environment
import servers

environment.prepare("benchmark")
servers.install()
environment.run(environment.PYTHON, "-m", "benchmarks", *sys.argv[1:], cwd=environment.ROOT)
