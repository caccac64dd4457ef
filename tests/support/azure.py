"""Azurite's queue service, with Azure's synchronous client as an independent one."""

import base64
import os
from pathlib import Path

from azure.storage.queue import QueueServiceClient

from .processes import Server, free_ports, require

AZURITE = Path(__file__).parents[2] / ".tools/node_modules/azurite/dist/src/queue/main.js"
ACCOUNT = "testing"
KEY = base64.b64encode(b"a dummy key \xfb\xff\xbf!").decode()  # with +, / and =


class Azurite:
    def __init__(self, folder):
        self._folder = folder
        [self.port] = free_ports(1)
        self.endpoint = f"http://127.0.0.1:{self.port}/{ACCOUNT}"
        self.url = f"azure://:{KEY}@{ACCOUNT}?endpoint_url={self.endpoint}"
        self.connection_string = (
            f"AccountName={ACCOUNT};AccountKey={KEY};QueueEndpoint={self.endpoint}"
        )
        self.client = QueueServiceClient.from_connection_string(
            self.connection_string, retry_total=0
        )

    def __enter__(self):
        if not AZURITE.exists():
            raise RuntimeError("Azurite is missing; run python3 scripts/test.py to install it")
        command = [
            *(require("node"), AZURITE, "--location", self._folder / "data"),
            *("--queueHost", "127.0.0.1", "--queuePort", str(self.port)),
            *("--disableTelemetry", "--skipApiVersionCheck", "--silent"),
        ]
        environment = {**os.environ, "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
        self._server = Server(command, self.port, self._folder / "azurite.log", env=environment)
        return self

    def __exit__(self, *_):
        self._server.kill()

    def restart(self):
        """Gently, since Azurite writes its files only every few seconds and as it closes."""
        self._server.process.terminate()
        self._server.process.wait(60)
        self.__enter__()
