"""Tells a URL that a job begins or has ended."""

from collections.abc import Mapping
from ssl import SSLContext
from typing import Literal

import msgspec

from ..._core.errors import ConfigurationError, DestinationError
from ..context import RunningJob
from ..hook_set import Hook
from .when import Limited, When


def ping(
    url: str,
    *,
    when: When = "always",
    headers: Mapping[str, str] | None = None,
    ssl_context: SSLContext | None = None,
    proxy: str | Literal[False] | None = None,
) -> Hook:
    """Return a hook that POSTs the job's name, id, attempt and type of error to `url`.

    The request is not retried. It needs the `http` extra.
    """
    from ...handlers.http.address import PLACEHOLDER, HttpAddress, checked_headers
    from ...handlers.http.client import HttpClient
    from ...handlers.http.proxy import choose_proxy

    address = HttpAddress(url)
    if PLACEHOLDER in url:
        raise ConfigurationError(f"a ping's URL is fixed; leave out {PLACEHOLDER}")
    given = checked_headers(headers or {}, address.authorization)
    chosen_proxy = choose_proxy(proxy, address.origin)

    async def post(job: RunningJob) -> None:
        error = None if job.error is None else type(job.error).__name__  # its text may be private
        facts = {"job": job.name, "id": job.id, "attempt": job.attempt, "error": error}
        # A client for each ping, since with sync:// each job may have a loop of its own.
        client = HttpClient(
            {"Content-Type": "application/json", **given}, ssl_context, chosen_proxy
        )
        try:
            reply = await client.post(address.url_for(""), msgspec.json.encode(facts))
        finally:
            await client.aclose()
        if not reply.confirms_all:
            raise DestinationError(f"{address.origin} answered {reply} to a ping")

    return Limited(post, when, reads_output=False)
