"""An HTTP route that passes each reply to a job.

A message is done only once its reply's job is stored. So if the worker dies in between, the message
comes back and its request is repeated.
"""

import logging
from hashlib import sha256
from typing import Any, NamedTuple

import anyio
import msgspec

from ..._core.codec import decompress
from ..._core.errors import ConfigurationError, DeliveryFailed, MessageTooLarge
from ..._core.handler import MessageHandler, describe
from ..._core.message import Message
from ...handlers.http.endpoint import AskingEndpoint
from ...handlers.http.reply import Reply
from ..arguments import to_json
from ..chains import TRANSIENT_ERRORS
from ..dispatcher import Dispatch
from ..job import Job
from ..texts import Loose, bind_loosely, takes
from .pattern import Parts, Pattern
from .reply import MOST_HEADER_BYTES, RoutedMessage, RouteReply, headers_to_keep
from .route import MessageRoute
from .targets import Parcel, ToHttp

REPLY = "reply"
USUAL_REPLY_BYTES = 256 * 1024
MOST_REMEMBERED = 10_000

_logger = logging.getLogger("batchsender.routes")


class _Request(NamedTuple):
    """A message for the endpoint, and what its reply's job is to be told of it."""

    message: Message
    routed: RoutedMessage
    parts: Parts


class _Answered(NamedTuple):
    request: _Request
    reply: Reply


class ToHttpWithReply(ToHttp):
    """The target. It refuses a message before its request if no job could be made of the reply."""

    _endpoint: AskingEndpoint

    def __init__(self, url: str, route: MessageRoute, pattern: Pattern) -> None:
        super().__init__(url, route, pattern)
        self._job = _ReplyJob(route, pattern)
        self._exchanges = _Exchanges(self._endpoint, self._job, route.id)

    def _endpoint_for(self, route: MessageRoute) -> AskingEndpoint:
        statuses = route.reply_statuses
        if not isinstance(statuses, list | tuple | set | range) or not all(
            isinstance(each, int) and 200 <= each < 600 for each in statuses
        ):
            raise ConfigurationError(
                "reply_statuses must be a list of statuses, such as [404, 422]"
            )
        options = {"max_reply_bytes": USUAL_REPLY_BYTES, **route.options}
        return AskingEndpoint(self._url.pieces, statuses, **options)

    def pack(self, message: Message, parts: Parts) -> Parcel:
        _, url, message = super().pack(message, parts)
        payload = bytes(message.payload)
        if message.format and (encoding := message.format.content_encoding):
            payload = decompress(payload, encoding, self._endpoint.max_message_bytes)
        headers = dict(message.headers or ())
        routed = RoutedMessage(message.id, message.channel, payload, message.key, headers)
        request = _Request(message, routed, parts)
        self._job.check(request)
        return Parcel(self._exchanges, url, message.copy(request))


class _ReplyJob:
    """Makes the dispatch for a reply. The route alone says which job that is."""

    def __init__(self, route: MessageRoute, pattern: Pattern) -> None:
        job = route.reply_job
        if not isinstance(job, Job):
            raise ConfigurationError("reply_job must be a function that @jobs.job has registered")
        if not takes(job, REPLY) or REPLY in pattern.names:
            raise ConfigurationError(
                f"job {job.name!r} must have a parameter `{REPLY}: RouteReply`, "
                "and the pattern no part of that name"
            )
        job._arguments.check_complete(dict.fromkeys([REPLY, *pattern.names]))
        sample = RouteReply(200, {}, b"", RoutedMessage("", "", b""))
        job._arguments.decode_one(REPLY, to_json(sample, "a reply"))
        self._job: Job[..., Any] = job
        self.dispatcher = job._dispatcher

    def check(self, request: _Request) -> None:
        """Raises InvalidMessage unless there is room for any reply's status and headers."""
        largest = {"": '"' * (MOST_HEADER_BYTES // 2)}  # Quotes grow the most in an envelope.
        try:
            self._prepare(request, RouteReply(200, largest, b"", request.routed))
        except MessageTooLarge as error:
            raise MessageTooLarge(f"it would not fit in its reply's job: {error}") from None

    def prepare(self, request: _Request, reply: Reply) -> Dispatch:
        """The body is cut down to what the job's queue can hold."""
        headers, lacks_headers = headers_to_keep(reply.headers)
        body, is_truncated = reply.body, reply.is_truncated or lacks_headers
        while True:
            try:
                kept = RouteReply(reply.status, headers, body, request.routed, is_truncated)
                return self._prepare(request, kept)
            except MessageTooLarge:
                if not body:
                    raise
                body, is_truncated = body[: len(body) * 3 // 4], True

    def _prepare(self, request: _Request, reply: RouteReply) -> Dispatch:
        job, routed = self._job, request.routed
        given: dict[str, Loose] = {n: text for n, text in request.parts.items() if takes(job, n)}
        given[REPLY] = to_json(reply, "its headers")
        step, job_id = bind_loosely(job, given)._step, f"{routed.id}-reply"
        return Dispatch(job_id, [self.dispatcher.prepare_step(step, job_id, routed.id)])


class _Exchanges(MessageHandler):
    """Makes each request and stores its reply's job. It owns the replies that are not stored yet.

    While it has one, it makes no request. So a queue that is down causes no repeats, and it never
    holds more replies than there were requests at one time.
    """

    max_batch_messages = 1

    def __init__(self, endpoint: AskingEndpoint, job: _ReplyJob, route_id: str) -> None:
        self._endpoint = endpoint
        self._job = job
        self._route_id = route_id
        # Both are by the digest of the request.
        self._unstored: dict[bytes, _Answered] = {}
        #: For messages that are back in their queue: None if the job is stored, or else why not.
        self._settled_late: dict[bytes, str | None] = {}
        self._catching_up = anyio.Lock()

    async def send_batch(self, messages: list[Message], channel: str) -> list[Message]:
        [message] = messages
        digest = _digest_of(message.payload, channel)
        try:
            await self._catch_up(message, digest)
            if digest in self._settled_late:
                refusal = self._settled_late.pop(digest)
            elif answered := await self._ask(message, channel):
                refusal = await self._store_or_keep(message, digest, answered)
            else:
                return [message]
        except _NotStored as error:
            return [message.defer(f"{message.last_error}: {error}")]
        return [message.reject(refusal)] if refusal else []

    async def _catch_up(self, message: Message, digest: bytes) -> None:
        if not self._unstored:
            return
        # The mark comes first, so that it stands if the route's timeout ends the wait.
        own = self._unstored.get(digest)
        message.defer(
            _not_stored(own) if own else "it waits for an earlier reply's job to be stored"
        )
        async with self._catching_up:
            for each, answered in list(self._unstored.items()):
                self._settled_late[each] = await self._store(answered)
                self._unstored.pop(each, None)
                if len(self._settled_late) > MOST_REMEMBERED:
                    del self._settled_late[next(iter(self._settled_late))]
        message.unmark()

    async def _ask(self, message: Message, url: str) -> _Answered | None:
        """None if it has marked the message."""
        request: _Request = message.payload
        if (reply := await self._endpoint.ask(request.message, url)) is None:
            message.mark_like(request.message)
            return None
        return _Answered(request, reply)

    async def _store_or_keep(
        self, message: Message, digest: bytes, answered: _Answered
    ) -> str | None:
        message.defer(_not_stored(answered))
        try:
            refusal = await self._store(answered)
        except BaseException:  # The route's timeout cancels it, too.
            self._unstored[digest] = answered
            raise
        message.unmark()
        return refusal

    async def _store(self, answered: _Answered) -> str | None:
        """Return the reason if it can never be stored. Raises _NotStored if it may be later."""
        try:
            await self._job.dispatcher.send(self._job.prepare(*answered))
        except Exception as error:  # With sync://, this may be the job's own.
            is_final = isinstance(error, DeliveryFailed) and error.message.verdict == "rejected"
            if is_final or not isinstance(error, TRANSIENT_ERRORS):
                return _refused(answered.reply.status, error)
            raise _NotStored(error) from None
        return None

    async def aclose(self) -> None:
        if self._unstored or self._settled_late:
            _logger.warning(
                "route %r: up to %d request(s) will be repeated, since their replies' jobs could "
                "not be stored before their messages went back to the queue",
                self._route_id,
                len(self._unstored) + len(self._settled_late),
            )
        await self._endpoint.aclose()


class _NotStored(Exception):
    """The queue of the reply's job is down."""


def _digest_of(request: _Request, url: str) -> bytes:
    """The id is not enough, since another program may give two messages the same one."""
    return sha256(msgspec.json.encode([url, request.routed, dict(request.parts)])).digest()


def _not_stored(answered: _Answered) -> str:
    return (
        f"its request was answered {answered.reply.status}, and any other worker would repeat it, "
        "since the reply's job is not stored yet"
    )


def _refused(status: int, error: Exception) -> str:
    return (
        f"its request was answered {status}, and a retry would repeat it; "
        f"the reply's job was refused: {describe(error)}"
    )
