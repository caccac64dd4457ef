"""Real Django on PostgreSQL. Its set-up cannot be undone, so it runs in other processes."""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from batchsender.queues import open_queue

from ..support.helpers import run_program
from .support import stored

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
WORK = ("-m", "batchsender", "work", "--max-idle", "0", "--concurrency", "1")


@pytest.fixture
def python(postgresql, tmp_path):
    """Runs Python in an empty folder, with a database of its own."""
    name = tmp_path.name
    asyncio.run(postgresql.run(f"CREATE DATABASE {name}"))
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "src", ROOT, HERE])),
        "PGHOST": "127.0.0.1",
        "PGPORT": str(postgresql.port),
        "PGUSER": "postgres",
        "PGSSLMODE": "disable",
        "PGDATABASE": name,
    }

    def run(*arguments, settings="django_project.settings", code=0):
        result = subprocess.run(
            [sys.executable, *arguments],
            env={**environment, "DJANGO_SETTINGS_MODULE": settings},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert result.returncode == code, result.stderr
        return result

    return run


def test_the_cases_pass_in_djangos_test_runner(python):
    result = python("-m", "django", "test", "--buffer", "django_project.cases")
    assert "Ran 23 tests" in result.stderr


def test_work_sets_django_up_for_each_apps_jobs_and_their_children(python, tmp_path):
    url = f"sqlite:///{tmp_path}/other.db"
    names = ["cut_in_a_child", "query_in_a_child"]
    payloads = [stored(f"django_project.notes.jobs.{name}") for name in names]
    open_queue(url).publish_blocking(payloads, "default")
    result = python(*WORK, "django_project.app:jobs", "--url", url)
    assert result.stdout == "from the child notes.Note\n"
    assert "handled 2 messages, set aside 1" in result.stderr


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [("", "Set DJANGO_SETTINGS_MODULE"), ("shop.setings", "by DJANGO_SETTINGS_MODULE failed")],
)
def test_missing_settings_are_named(python, settings, complaint):
    result = python(*WORK, "django_project.notes.jobs:jobs", settings=settings, code=2)
    assert complaint in result.stderr


def test_a_program_without_django_does_not_import_it(tmp_path):
    (tmp_path / "app.py").write_text("from batchsender.jobs import Jobs\njobs = Jobs()")
    program = """
        import sys
        from batchsender.cli import main

        assert main(["dispatch", "app:jobs", "noop"]) == main(["work", "app:jobs", "--once"]) == 0
        assert not {"django", "asgiref"} & sys.modules.keys()
    """
    run_program(program, cwd=tmp_path, env={**os.environ, "DJANGO_SETTINGS_MODULE": ""})


def test_the_example_mails_a_receipt_from_a_worker(python, tmp_path):
    shutil.copytree(ROOT / "examples/django_shop", tmp_path, dirs_exist_ok=True)
    shop = """
from django.core.management import call_command
from django.test import Client

call_command("migrate")
for email, status in [("ada@example.com", 201), ("no address", 400)]:
    assert Client(SERVER_NAME="localhost").post("/orders", {"email": email}).status_code == status
call_command("test")
"""
    tested = python("manage.py", "shell", "-c", shop, settings="shop.settings")
    assert "Ran 1 test" in tested.stderr
    mails = python(*WORK, "shop.jobs:jobs", settings="shop.settings").stdout
    assert mails.count("Subject: Your receipt\n") == mails.count("To: ada@example.com\n") == 1
