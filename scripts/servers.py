"""Installs the servers that the tests and benchmarks start for themselves."""

import os
import shutil
import subprocess
import sys

from environment import ROOT, run

# A program that we need: the Debian package that has it.
PROGRAMS = {
    "/usr/lib/rabbitmq/bin/rabbitmq-server": "rabbitmq-server",
    "promtool": "prometheus",
    "redis-server": "redis-server",
    "beanstalkd": "beanstalkd",
    "pg_createcluster": "postgresql",
    "/usr/sbin/pgbouncer": "pgbouncer",
    "node": "nodejs",
    "npm": "npm",
    "git": "git",
}
NPM_PACKAGES = {"kinesalite": "3.3.3", "azurite": "3.35.0", "pyright": "1.1.414"}


def install():
    if missing := [package for program, package in PROGRAMS.items() if not shutil.which(program)]:
        _install_debian_packages(missing)
    tools = ROOT / ".tools"
    if not all((tools / "node_modules" / name).exists() for name in NPM_PACKAGES):
        packages = [f"{name}@{version}" for name, version in NPM_PACKAGES.items()]
        print(f"Installing {' and '.join(packages)} from npm in {tools}", flush=True)
        options = ("--no-package-lock", "--no-audit", "--no-fund", "--loglevel=error")
        run("npm", "install", "--prefix", tools, *options, *packages)


def _install_debian_packages(packages):
    needed = f"The tests need these Debian packages: {' '.join(packages)}."
    if not shutil.which("apt-get"):
        sys.exit(f"{needed} There is no apt-get here, so run the tests on Debian or Ubuntu.")
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    if sudo and not shutil.which("sudo"):
        sys.exit(f"{needed} Install them as root, then run this again.")
    print(f"{needed} Installing them with apt-get; Debian may start them as services.", flush=True)
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    for command in (["update"], ["install", "--yes", "--no-install-recommends", *packages]):
        if subprocess.run([*apt, *command], stdout=subprocess.DEVNULL).returncode:
            sys.exit(f"{needed} apt-get failed; install them, then run this again.")
