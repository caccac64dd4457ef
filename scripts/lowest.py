"""Test against the lowest release of each requirement that pyproject.toml allows.

Arguments are for pytest. With none, it runs the tests that depend most on those libraries.
"""

import re
import sys
import tomllib

import environment
import servers
from environment import ROOT, run

VENV = environment.VENV.with_name(f"{environment.VENV.name}-lowest")
PYTHON = VENV / environment.PYTHON.relative_to(environment.VENV)

TESTS = [
    "examples/ironmq/tests/test_ironmq_driver.py",
    *(
        f"tests/queues/test_{name}.py"
        for name in ("sqs", "sql", "amqp", "azure", "beanstalk", "healing", "redis")
    ),
    "tests/queues/test_sql_on_sqlite.py",
    "tests/handlers",
    *(f"tests/cli/test_{name}.py" for name in ("admin", "config", "look", "send", "work")),
    "tests/core/test_codecs.py",
    "tests/test_opentelemetry.py",
    "tests/test_prometheus.py",
    "tests/test_prometheus_processes.py",
]
LEFT_OUT = [
    # These are slow, and depend on our own logic more than on a library.
    "TestThrottling",
    "test_kinesis_shards",
    "test_rabbitmq_faults",
    "test_competing_workers",
    "test_a_message_that_kills_its_worker",
    "across_a_restart_of_the_server",
    # In these, older asyncpg and aiohttp log "Future exception was never retrieved".
    "test_calls_cancelled_at_any_moment_lose_nothing_and_log_nothing",
    "test_a_refusal_from_a_peer_that_reads_no_more",
]


def floors():
    """Each requirement, pinned to its floor. A resolver's own "lowest" could settle above one."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in requirements:
            if found := re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", requirement):
                yield f"{found[1]}=={found[2]}"
            elif not requirement.startswith("batchsender["):
                sys.exit(f"{requirement!r} in pyproject.toml has no floor; write NAME>=VERSION.")


environment.prepare("test")
servers.install()
print(f"Installing the lowest versions in {VENV}", flush=True)
# pip would spend a minute on finding the test tools that fit these versions.
uv = environment.BIN / "uv"
run(uv, "venv", "--quiet", "--allow-existing", "--python", environment.PYTHON, VENV)
install = (uv, "pip", "install", "--quiet", "--python", PYTHON)
projects = ("--editable", ".[all]", "--editable", environment.PLUGIN)
run(*install, *projects, "--group", "test", *floors(), cwd=ROOT)

selection = [*TESTS, "-k", f"not ({' or '.join(LEFT_OUT)})"]
run(PYTHON, "-m", "pytest", *(sys.argv[1:] or [*environment.IN_PARALLEL, *selection]), cwd=ROOT)
