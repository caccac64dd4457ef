"""What must work without the names that only POSIX has. No test runs on Windows itself."""

from .support.helpers import run_program


def test_queues_jobs_and_commands_import_without_posix_names():
    program = """
        import asyncio, os, signal, subprocess, sys, uuid

        sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
        del os.fork, os.register_at_fork, os.geteuid, os.killpg, os.pwrite
        del signal.SIGKILL, signal.SIGURG, signal.SIGHUP

        import batchsender.cli.app, batchsender.jobs.hooks, batchsender.jobs.routes
        import batchsender.logging, batchsender.prometheus, batchsender.queues.drivers.file
        from batchsender.queues import open_queue

        print(open_queue("sqlite:///never-opened.db"))
    """
    assert run_program(program).stdout == "<Queue sqlite>\n"
