"""Installs the project as a user would, and runs it outside the checkout."""

import shutil
import subprocess
import sys
import venv

import pytest

import batchsender

from .support.helpers import run_program
from .test_docs import ROOT, examples

EXTRAS = {
    "kinesis": "import batchsender.handlers.kinesis",
    "rabbitmq": "import batchsender.handlers.rabbitmq",
    "kafka": "import batchsender.handlers.kafka",
    "http": "import batchsender.handlers.http",
    "beanstalk": "import batchsender.queues.drivers.beanstalk",
    "sql": "import batchsender.queues.drivers.sql",
    "opentelemetry": "import batchsender.opentelemetry",
    "redis": "import batchsender.queues.drivers.redis",
    "zstd": "import batchsender; batchsender.ZstdCodec()",
    "sqs": "import batchsender.queues.drivers.sqs",
    "azure": "import batchsender.queues.drivers.azure",
    "cron": "from batchsender.jobs import Jobs; Jobs().job(cron='0 0 * * *')",
    "cli": "import batchsender.cli.app",
    "firehose": "import batchsender.handlers.firehose",
    "cloudwatch": "import batchsender.handlers.cloudwatch",
    "sns": "import batchsender.handlers.sns",
}


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A wheel and a git repository, both of the working tree as it is now."""
    folder = tmp_path_factory.mktemp("sources")
    project = folder / "project"
    shutil.copytree(ROOT / "src", project / "src")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-C", project)
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=Snapshot")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, project)
    return {"wheel": next(folder.glob("*.whl")).as_uri(), "git": f"git+{project.as_uri()}"}


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("source", "extras"), [("wheel", "[all]"), ("git", "")])
def test_an_install_runs_the_first_example(sources, tmp_path, source, extras):
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv/bin/python"
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "install", "--no-compile", f"batchsender{extras} @ {sources[source]}")

    program, output = examples(ROOT / "README.md")[0]
    assert run_program(program, python=python, cwd=tmp_path).stdout == output
    program, output = examples(ROOT / "docs/how-to/synchronous.md")[0]
    assert run_program(program, python=python, cwd=tmp_path).stdout == output
    assert list(tmp_path.glob("venv/lib/*/site-packages/batchsender/py.typed"))
    assert list(tmp_path.glob(f"venv/lib/*/*/batchsender-{batchsender.__version__}.dist-info"))
    if extras:
        assert batchsender.__version__ in run(tmp_path / "venv/bin/batchsender", "--version")
    for extra, use in EXTRAS.items():
        attempt = f"try:\n    {use}\nexcept ImportError as error:\n    print(error)"
        complaint = run_program(attempt, python=python, cwd=tmp_path).stdout
        assert not complaint if extras else f"batchsender[{extra}]" in complaint


def test_importing_the_package_loads_no_client_library():
    loaded = run_program("import sys, batchsender; print(*sys.modules)").stdout.split()
    clients = {"aiormq", "botocore", "filelock", "prometheus_client", "trio", "zstandard"}
    assert "batchsender._core.sender" in loaded
    assert clients.isdisjoint(loaded)
