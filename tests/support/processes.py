"""Starting and stopping real servers on free loopback ports."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


def require(program):
    found = shutil.which(program)
    if found is None:
        raise RuntimeError(f"{program} is missing; run python3 scripts/test.py to install it")
    return found


class Server:
    """A process, with its children, that is ready when its port takes connections."""

    def __init__(self, command, port, log, **options):
        self.port = port
        with open(log, "ab") as output:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **options,
            )
        try:
            self._wait_until_listening(log)
        except BaseException:
            self.kill()
            raise

    def _wait_until_listening(self, log):
        deadline = time.monotonic() + 90
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                return socket.create_connection(("127.0.0.1", self.port), timeout=1).close()
            except OSError:
                time.sleep(0.05)
        raise RuntimeError(f"{self.process.args[0]} did not start:\n{log.read_text()[-3000:]}")

    def kill(self):
        if was_running := self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        # Its children may hold the port a moment longer, and pass for a restarted server.
        deadline = time.monotonic() + 5
        with suppress(OSError):
            while was_running and time.monotonic() < deadline:
                socket.create_connection(("127.0.0.1", self.port), timeout=1).close()
                time.sleep(0.01)
