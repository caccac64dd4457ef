"""A private PostgreSQL cluster, and asyncpg as an independent client of it."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import asyncpg
import trustme

from .processes import Server, free_ports, require

PASSWORD = "s3cret/@"
HOST_NAME = "database.invalid"  # in its certificate, and in no DNS
# The role `guarded` needs TLS and its password. The others are trusted, which is quicker.
ACCESS = """
hostssl all guarded 127.0.0.1/32 scram-sha-256
host    all guarded 127.0.0.1/32 reject
host    all all     127.0.0.1/32 trust
"""


def program(name):
    installed = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))  # Debian's, not on PATH
    return require(installed[-1] if installed else name)


class PostgreSQL:
    def __enter__(self):
        # It refuses to run as root, and another user cannot reach into pytest's folders.
        self.folder = Path(tempfile.mkdtemp(prefix="batchsender-postgresql-"))
        self._as_owner = {"cwd": self.folder}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._as_owner.update(user=nobody.pw_uid, group=nobody.pw_gid, extra_groups=[])
        [self.port] = free_ports(1)
        self.url = self.url_for("postgres")
        self.ca_file = self.folder / "ca.pem"
        try:
            self._make_cluster()
            self.start()
        except BaseException:
            shutil.rmtree(self.folder)
            raise
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self.folder)

    def url_for(self, user, query="sslmode=disable", port=None):
        return f"postgresql://{user}@127.0.0.1:{port or self.port}/postgres?{query}"

    def _make_cluster(self):
        authority, certificate = trustme.CA(), self.folder / "server.pem"
        authority.cert_pem.write_to_path(self.ca_file)
        authority.issue_cert("127.0.0.1", HOST_NAME).private_key_and_cert_chain_pem.write_to_path(
            certificate
        )
        certificate.chmod(0o600)
        for path in (self.folder, certificate):
            os.chown(path, self._as_owner.get("user", -1), -1)
        options = ["--username=postgres", "--no-sync", "--no-locale", "--encoding=UTF8"]
        command = [program("initdb"), *options, "data"]
        subprocess.run(command, check=True, capture_output=True, **self._as_owner)
        (self.folder / "data/pg_hba.conf").write_text(ACCESS)
        (self.folder / "data/postgresql.conf").write_text(
            f"listen_addresses = '127.0.0.1'\nport = {self.port}\nunix_socket_directories = ''\n"
            f"ssl = on\nssl_cert_file = '{certificate}'\nssl_key_file = '{certificate}'\n"
            "fsync = off\nautovacuum = off\n"
        )

    def start(self):
        command, log = [program("postgres"), "-D", "data"], self.folder / "server.log"
        self._server = Server(command, self.port, log, **self._as_owner)
        is_ready = [program("pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(self.port)]
        while subprocess.run(is_ready).returncode:  # it listens while it still recovers
            assert self._server.process.poll() is None, log.read_text()
            time.sleep(0.05)

    def crash(self):
        """No checkpoint and no goodbye. Unlike SIGKILL, this reaches its children too."""
        self._server.process.send_signal(signal.SIGQUIT)
        self._server.process.wait()

    def restart(self):
        self.crash()
        self.start()

    @contextmanager
    def pooler(self):
        """The URL of a PgBouncer that gives each transaction the next of three connections."""
        [port], settings = free_ports(1), self.folder / "pgbouncer.ini"
        (self.folder / "users.txt").write_text('"postgres" ""\n')
        settings.write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={self.port}\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users.txt\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
        )
        command = [require("/usr/sbin/pgbouncer"), settings]
        pooler = Server(command, port, self.folder / "pgbouncer.log", **self._as_owner)
        try:
            yield self.url_for("postgres", port=port)
        finally:
            pooler.kill()

    async def run(self, script):
        await self._use(lambda connection: connection.execute(script))

    async def query(self, query, *values):
        return list(map(tuple, await self._use(lambda c: c.fetch(query, *values))))

    async def _use(self, request):
        connection = await asyncpg.connect(self.url)
        try:
            return await request(connection)
        finally:
            await connection.close()
