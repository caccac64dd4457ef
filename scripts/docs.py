"""Set up, then run MkDocs with these arguments; with none, build the manual in build/site.

`python3 scripts/docs.py serve` shows the manual in a browser, and rebuilds it as you edit.
"""

import sys

import environment

environment.prepare("docs")
arguments = sys.argv[1:] or ["build"]
environment.run(environment.PYTHON, "-m", "mkdocs", *arguments, cwd=environment.ROOT)
