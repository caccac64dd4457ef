"""Posts messages to any URL, and says what the reply means for them."""

from asyncio import get_running_loop
from collections.abc import Container

from yarl import URL

from ... import BatchRefused, BatchSenderError, BatchTooLarge, DestinationError, Message
from ...toolkit import clear_marks, marked, renew_after_fork
from .auth import AuthenticatingClient
from .body import Body
from .client import HttpClient
from .reply import MULTI_STATUS, Reply
from .results import ReadReply, mark_items

TOO_LARGE = 413
INVALID = {400, 422}
#: A conflict may pass, so it condemns no message at once.
CONFLICT = 409
#: No message can cause these. Any other may come from one, as a 500 or a firewall's 403 can.
DESTINATIONS_OWN = {*range(300, 400), 401, 404, 405, 407, 410, 429, 503}
SHORTEST_PAUSE = 0.05


class RequestFailed(BatchSenderError):
    """The reply points to a message, and trying again may help."""


class Poster:
    """Owns the pause that each URL has asked for. It lives on the loop's thread."""

    def __init__(
        self,
        client: HttpClient | AuthenticatingClient,
        body: Body,
        read_reply: ReadReply | None,
        max_retry_after: float,
        has_one_url: bool,
    ) -> None:
        #: The statuses that count against a message.
        self.message_faults = {CONFLICT}
        self._client = client
        self._body = body
        self._read_reply = read_reply
        self._max_retry_after = max_retry_after
        self._has_one_url = has_one_url
        self._paused_until: dict[URL, float] = {}
        renew_after_fork(self._forget_pauses)  # Their clock is the parent's loop.

    def _forget_pauses(self) -> None:
        self._paused_until = {}

    async def aclose(self) -> None:
        self._forget_pauses()
        await self._client.aclose()

    async def post(self, url: URL, messages: list[Message]) -> list[Message]:
        """Post at most one body, and return the messages that it did not deliver.

        What one request cannot hold is postponed. If a second were to hang, the call would fail as
        a whole, and the first would be sent twice.
        """
        clear_marks(messages)
        if (seconds := self._rest_of_the_pause(url)) > 0:
            return [message.postpone(seconds) for message in messages]
        values = self._body.values_that_fit(messages)
        if len(values) < len(messages):
            for message in messages:
                if message not in values and message.verdict is None:
                    message.postpone()
        if part := list(values):
            body = self._body.join(list(values.values()))
            reply = await self._client.post(url, body, self._body.headers_for(part))
            if self._read_reply and reply.is_success:
                await mark_items(self._read_reply, reply, part, str(url.origin()))
            elif not reply.confirms_all:
                self._judge_failure(url, reply, part, len(body))
        return marked(messages)

    async def ask(self, url: URL, message: Message, answers: Container[int]) -> Reply | None:
        """Post one message, and return a reply whose status is among `answers`.

        Any other outcome is raised, or marked on the message, as by `post`.
        """
        if (seconds := self._rest_of_the_pause(url)) > 0:
            message.postpone(seconds)
            return None
        body = self._body.join([self._body.value_of(message)])
        reply = await self._client.post(url, body, self._body.headers_for([message]))
        if reply.status in answers:
            return reply
        self._judge_failure(url, reply, [message], len(body))
        return None

    def _rest_of_the_pause(self, url: URL) -> float:
        return self._paused_until.get(url, 0) - get_running_loop().time()

    def _judge_failure(self, url: URL, reply: Reply, part: list[Message], size: int) -> None:
        reason = f"{url.origin()} answered {reply}"
        if reply.status == MULTI_STATUS:
            # Each retry would store the accepted part again, and get the same reply.
            for message in part:
                message.reject(
                    f"{reason}, so it may have stored only some of the batch, and a retry would "
                    "repeat those; give the HttpHandler a read_reply"
                )
            return
        if reply.status == TOO_LARGE:
            raise BatchTooLarge(f"{reason} to a body of {size:,} bytes")
        if reply.status in INVALID:
            raise BatchRefused(reason)
        if reply.status in self.message_faults:
            raise RequestFailed(reason)
        if (seconds := min(reply.retry_after, self._max_retry_after)) > 0:
            self._pause(url, part, seconds, f"{reason}; waiting {seconds:g} s for its Retry-After")
            return
        if 300 <= reply.status < 400:
            reason += "; redirects are not followed, so give the final URL"
        raise DestinationError(reason, certain=reply.status in DESTINATIONS_OWN)

    def _pause(self, url: URL, part: list[Message], seconds: float, reason: str) -> None:
        seconds = max(seconds, SHORTEST_PAUSE)
        now, pauses = get_running_loop().time(), self._paused_until
        until = max(pauses.pop(url, now), now + seconds)
        while pauses and pauses[oldest := next(iter(pauses))] <= now:
            del pauses[oldest]
        pauses[url] = until
        if self._has_one_url:
            raise DestinationError(reason, retry_after=seconds)
        for message in part:  # The handler's other URLs go on.
            message.defer(reason, seconds)
