"""Adds the headers of the user's `auth` to each request, and renews them when they are refused."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from math import inf
from time import monotonic
from typing import NamedTuple

import anyio.to_thread
from yarl import URL

from ... import ConfigurationError, DestinationError
from ...toolkit import renew_after_fork
from .address import checked_headers
from .client import HttpClient
from .reply import Reply

Auth = Callable[[], Mapping[str, str] | Awaitable[Mapping[str, str]]]

UNAUTHORIZED = 401
FORBIDDEN = 403
#: `auth` is left alone for this long after it has failed, or has given headers that were refused.
REST_SECONDS = 1.0
#: Some receivers answer 403 to an expired token. A message can cause a 403 too, so it renews only
#: headers of this age.
LEAST_AGE_FOR_FORBIDDEN = 10.0


class _Token(NamedTuple):
    """One answer of `auth`."""

    headers: dict[str, str]
    given_at: float

    def seems_expired(self, reply: Reply) -> bool:
        if reply.status == FORBIDDEN:
            return monotonic() - self.given_at >= LEAST_AGE_FOR_FORBIDDEN
        return reply.status == UNAUTHORIZED


class AuthenticatingClient:
    """Owns the token that all calls of one handler share. It lives on the loop's thread."""

    def __init__(self, client: HttpClient, auth: Auth) -> None:
        self._client = client
        self._auth = auth
        self._reset()
        renew_after_fork(self._reset)

    def _reset(self) -> None:
        self._token: _Token | None = None
        self._asking = asyncio.Lock()
        self._resting_until = -inf
        #: Why `auth` last gave no token.
        self._failure = ""

    async def aclose(self) -> None:
        self._reset()
        await self._client.aclose()

    async def post(self, url: URL, body: bytes, headers: Mapping[str, str] | None = None) -> Reply:
        """A request with an expired token stored nothing, so it is repeated with a new one."""
        token = self._token or await self._next_token()
        reply = await self._client.post(url, body, {**(headers or {}), **token.headers})
        if not token.seems_expired(reply):
            return reply
        if token is self._token:  # Otherwise another call has found that out first.
            if monotonic() < self._resting_until:
                return reply
            self._token = None
        token = self._token or await self._next_token()
        reply = await self._client.post(url, body, {**(headers or {}), **token.headers})
        if token is self._token and token.seems_expired(reply):
            self._resting_until = monotonic() + REST_SECONDS
        return reply

    async def _next_token(self) -> _Token:
        """One call asks, and those that wait for it share its token or its failure."""
        async with self._asking:
            if self._token is None:
                if (seconds := self._resting_until - monotonic()) > 0:
                    raise DestinationError(self._failure, retry_after=seconds)
                try:
                    self._token = _Token(await _ask(self._auth), monotonic())
                except DestinationError as error:
                    raise self._rest(str(error), error.retry_after or REST_SECONDS) from None
                except asyncio.CancelledError:
                    self._rest("auth gave no answer within handler_timeout", REST_SECONDS)
                    raise
            return self._token

    def _rest(self, failure: str, seconds: float) -> DestinationError:
        self._failure = failure
        self._resting_until = monotonic() + seconds
        return DestinationError(failure, retry_after=seconds)


async def _ask(auth: Auth) -> dict[str, str]:
    """Every failure is a DestinationError, since no message is to blame for it."""
    answer: Mapping[str, str] | Awaitable[Mapping[str, str]]
    try:
        if inspect.iscoroutinefunction(auth):
            answer = auth()
        else:  # It has its own limiter, so as not to wait behind a web framework's threads.
            answer = await anyio.to_thread.run_sync(
                auth, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
            )
        headers = await answer if inspect.isawaitable(answer) else answer
    except DestinationError:
        raise
    except Exception as error:  # Its text may quote a token, or the secret that buys one.
        raise DestinationError(f"auth raised {type(error).__name__}") from None
    try:
        return checked_headers(headers, None)
    except ConfigurationError as error:
        raise DestinationError(f"auth returned no valid headers: {error}") from None
