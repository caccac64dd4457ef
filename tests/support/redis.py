"""A private Redis server, with its append-only file on."""

import time
from contextlib import suppress

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from .processes import Server, free_ports, require


class RedisServer:
    """`settings` are those of redis.conf, with _ for -. `client` is an independent client."""

    def __init__(self, folder, disabled=(), **settings):
        self.folder = folder
        [self.port] = free_ports(1)
        self.url = f"redis://127.0.0.1:{self.port}"
        defaults = {"bind": "127.0.0.1", "port": self.port, "save": "", "appendonly": "yes"}
        self._command = [require("redis-server")]
        for name, value in (defaults | settings).items():
            self._command += [f"--{name.replace('_', '-')}", str(value)]
        for command in disabled:
            self._command += ["--rename-command", command, ""]
        self.client = redis.Redis(
            "127.0.0.1",
            self.port,
            password=settings.get("requirepass"),
            retry=Retry(NoBackoff(), 0),
            protocol=2,
        )

    def __enter__(self):
        self._server = Server(self._command, self.port, self.folder / "redis.log", cwd=self.folder)
        while True:
            with suppress(redis.BusyLoadingError):
                self.client.ping()
                return self
            time.sleep(0.02)

    def __exit__(self, *_):
        self.client.close()
        self._server.kill()

    def restart(self):
        """With SIGKILL, so that only the append-only file carries anything over."""
        self.__exit__()
        self.__enter__()
