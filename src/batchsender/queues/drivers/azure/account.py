"""Which storage account a URL, its options and the environment name, and with what credential."""

import os
import re
from base64 import b64decode
from typing import Any
from urllib.parse import parse_qsl, unquote

from ...._core.errors import ConfigurationError, needs_extra

with needs_extra("azure"):
    from azure.storage.queue.aio import QueueServiceClient

VARIABLE = "AZURE_STORAGE_CONNECTION_STRING"
ACCOUNT_VARIABLE = "AZURE_STORAGE_ACCOUNT"
KEY_VARIABLE = "AZURE_STORAGE_KEY"

SECRET = re.compile(r"(?:AccountKey=|\bsig=)([^;&]+)", re.IGNORECASE)

_NAME = re.compile(r"[a-z0-9]{3,24}")
_URL = re.compile(rf"(?:(?::(?P<key>[^@?]+)@)?(?P<name>{_NAME.pattern}))?/*(?:\?(?P<query>.*))?")
_RULE = (
    f"use azure://:KEY@ACCOUNT, azure://ACCOUNT?SAS-TOKEN, or azure:// with {VARIABLE} set, or "
    f"with {ACCOUNT_VARIABLE} and {KEY_VARIABLE}; see docs/reference/drivers/azure.md"
)


class Account:
    """Makes clients. It reads the variables for each, so a new client has a rotated key."""

    def __init__(self, url: str, connection_string: str | None, credential: Any) -> None:
        if not (parts := _URL.fullmatch(url.partition("://")[2])):
            raise ConfigurationError(f"the URL names no Azure account; {_RULE}")
        query = parts["query"] or ""
        options = dict(parse_qsl(query))
        self._name = parts["name"]
        self._key = unquote(parts["key"] or "")
        self._endpoint = options.get("endpoint_url")
        self._token = "&".join(e for e in query.split("&") if not e.startswith("endpoint_url="))
        self._connection_string = connection_string
        self._credential = credential
        # A connection string has an endpoint of its own, so it must not override any part of a URL.
        self._is_url_empty = not (self._name or query)
        if connection_string is not None and not self._is_url_empty:
            raise ConfigurationError("the URL and connection_string both name an account; use one")
        if self._token and "sig" not in options:
            raise ConfigurationError(
                "an Azure URL's query may hold only endpoint_url and a SAS token"
            )
        if sum(map(bool, (self._key, self._token, credential))) > 1:
            raise ConfigurationError(f"an Azure account needs just one credential; {_RULE}")
        self.secrets = (*SECRET.findall(self._whole_string()), _variable(KEY_VARIABLE))

    def client(self, **options: Any) -> QueueServiceClient:
        try:
            client = self._client(retry_total=0, **options)
            b64decode(getattr(client.credential, "account_key", ""))
        except (ValueError, TypeError):
            raise ConfigurationError(
                f"the Azure account or its key is malformed; {_RULE}"
            ) from None
        return client

    def _whole_string(self) -> str:
        return (self._connection_string or "").strip() or _variable(VARIABLE)

    def _client(self, **options: Any) -> QueueServiceClient:
        if self._is_url_empty and (text := self._whole_string()):
            return QueueServiceClient.from_connection_string(text, self._credential, **options)
        name = self._name or _variable(ACCOUNT_VARIABLE)
        if not _NAME.fullmatch(name):
            raise ConfigurationError(f"the Azure account's name is missing or malformed; {_RULE}")
        endpoint = self._endpoint or f"https://{name}.queue.core.windows.net"
        credential = self._token or self._credential or self._shared_key(name)
        return QueueServiceClient(endpoint, credential, **options)

    def _shared_key(self, name: str) -> dict[str, str]:
        is_of_this_account = _variable(ACCOUNT_VARIABLE) in ("", name)
        if key := self._key or (is_of_this_account and _variable(KEY_VARIABLE)):
            return {"account_name": name, "account_key": key}
        raise ConfigurationError(f"the Azure account needs a credential; {_RULE}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()
