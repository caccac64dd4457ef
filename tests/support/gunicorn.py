"""Real gunicorn on a free loopback port."""

import os
import re
import signal
import sys
import textwrap

import httpx

from .processes import Server, free_ports


class Gunicorn(Server):
    """Serves the `app` of `source`, with `folder` as its working directory.

    `options` are gunicorn's own, such as "--preload"; `config` is the text of gunicorn.conf.py.
    """

    def __init__(self, folder, source, *options, config="", env=None):
        (folder / "service.py").write_text(textwrap.dedent(source))
        (folder / "gunicorn.conf.py").write_text(textwrap.dedent(config))
        [port] = free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        self._log = folder / "gunicorn.log"
        command = [sys.executable, "-m", "gunicorn", f"--bind=127.0.0.1:{port}", *options]
        super().__init__(
            [*command, "--no-control-socket", "service:app"],
            port,
            self._log,
            cwd=folder,
            env={**os.environ, **(env or {})},
        )

    @property
    def log(self):
        return self._log.read_text()

    @property
    def worker_pids(self):
        """Of every worker so far, in the order of their starts."""
        return [int(pid) for pid in re.findall(r"Booting worker with pid: (\d+)", self.log)]

    def request(self, method, path, **options):
        """On a connection of its own, so that any worker may answer."""
        # Plain HTTP, so loading the certificate store each time would only cost time.
        return httpx.request(
            method, self.url + path, timeout=30, trust_env=False, verify=False, **options
        )

    def stop(self):
        """Gracefully."""
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(timeout=60) == 0, self.log

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
