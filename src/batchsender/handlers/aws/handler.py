"""What the handlers for AWS have in common: the life of their clients."""

from typing import Any, Generic, TypeVar

from aiobotocore.session import AioSession

from ... import MessageHandler
from ...toolkit import keep_inherited, renew_after_fork
from .client import AwsClient

Client = TypeVar("Client", bound=AwsClient)


class AwsHandler(MessageHandler, Generic[Client]):
    """Owns a client for each region. A forked child makes clients of its own.

    `target` is the name or ARN that the handler was given, or "" if each channel names one.
    """

    def __init__(
        self,
        client_type: type[Client],
        target: str,
        session: AioSession | None,
        client_options: dict[str, Any],
    ) -> None:
        self._client_type = client_type
        self._target = target
        self._session = session
        self._client_options = client_options
        self._clients: dict[str | None, Client] = {}
        self._client_for(target)  # This checks the options.
        renew_after_fork(self._after_fork)

    def _after_fork(self) -> None:
        keep_inherited(self._clients)
        self._clients = {}

    def _client_for(self, target: str) -> Client:
        """An ARN's region comes before any other, since no other region has that target."""
        region = target.split(":")[3] if target.startswith("arn:") else None
        if region not in self._clients:
            options = self._client_options | ({"region_name": region} if region else {})
            self._clients[region] = self._client_type(self._session, options)
        return self._clients[region]

    async def open(self) -> None:
        async with self._client_for(self._target).use():
            pass

    async def aclose(self) -> None:
        for client in list(self._clients.values()):
            await client.aclose()

    def destination_name(self, channel: str) -> str:
        return self._target or channel
