"""Set up, then run every linter."""

import environment

environment.prepare("lint")
for tool, *arguments in (
    ("ruff", "check", "."),
    ("ruff", "format", "--check", "."),
    ("mypy", "--strict", "src", "examples/ironmq/src"),
    ("lint-imports",),
):
    environment.run(environment.BIN / tool, *arguments, cwd=environment.ROOT)
