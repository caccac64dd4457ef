"""Debian's beanstalkd, on a free loopback port."""

import greenstalk

from .processes import Server, free_ports, require


class Beanstalkd:
    def __init__(self, folder, *options, binlog=True):
        [self.port] = free_ports(1)
        self.url = f"beanstalk://127.0.0.1:{self.port}"
        self._log = folder / "beanstalkd.log"
        self._command = [require("beanstalkd"), "-l", "127.0.0.1", "-p", str(self.port), *options]
        if binlog:
            self._command += ["-b", str(folder)]

    def __enter__(self):
        self._server = Server(self._command, self.port, self._log)
        self.process = self._server.process
        return self

    def __exit__(self, *_):
        self._server.kill()

    def restart(self):
        self.__exit__()
        self.__enter__()

    def client(self, tube="default"):
        """As another program would connect."""
        return greenstalk.Client(("127.0.0.1", self.port), encoding=None, use=tube, watch=tube)
