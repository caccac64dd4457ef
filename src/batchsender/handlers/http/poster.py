"""Posts messages to any URL, and says what the reply means for each."""

from collections import Counter

from yarl import URL

from ..._core.engine.retry import NotYet
from ..._core.errors import BatchSenderError, DestinationError
from ..._core.forks import renew_after_fork
from ..._core.message import Message, mark_throttled, pace_of, postpone, total_size
from ..._core.rate_limiter import AT_ONCE, RateLimiter
from .body import Body
from .client import Client, Reply
from .pacing import UrlPace

TOO_LARGE = 413
INVALID = {400, 422}
MAY_BE_ONE_MESSAGE = {*INVALID, 409}  # a conflict may pass, so it condemns no message
MOST_INVALID_IN_A_ROW = 10  # more than that looks like a fault of the receiver
MOST_CHANNELS_REMEMBERED = 10_000
SHORTEST_PAUSE = 0.05
# How long requests stay small: for a limit of the receiver's, and to find an invalid message.
LIMIT_SECONDS, SEARCH_SECONDS = 60, 2

_REFUSED = "its request was refused"


class RequestRefused(BatchSenderError):
    """A message may be the cause, so the sender splits the batch to find it."""


class Poster:
    def __init__(self, client: Client, body: Body, max_retry_after: float) -> None:
        self.may_be_one_message = MAY_BE_ONE_MESSAGE
        self._client = client
        self._body = body
        self._max_retry_after = max_retry_after
        self._paces: dict[URL, UrlPace] = {}  # only of URLs that have asked for one
        self._invalid_in_a_row: Counter[str] = Counter()  # by channel, since its last 2xx
        renew_after_fork(self)

    def _after_fork(self) -> None:
        self._paces = {}  # their clock is the parent's loop

    async def aclose(self) -> None:
        self._paces.clear()
        await self._client.aclose()

    async def post(self, url: URL, messages: list[Message]) -> None:
        """Mark each message that is not sent, or raise for them all.

        At most one request is accepted, and what it cannot hold is postponed. If a second were to
        hang, the call would fail as a whole and the first would be sent twice.
        """
        pace = self._paces.get(url)
        if pace and pace.seconds_to_wait:
            _wait_out(pace, messages)
            return
        values = self._body.values_that_fit(pace.first_turn(messages) if pace else messages)
        part = list(values)
        while part:
            body = self._body.join([values[m] for m in part])
            reply = await self._client.post(url, body, self._body.headers_for(part))
            is_invalid = self._blames_a_message(reply, part[0].channel)
            if len(part) == 1 and is_invalid and (len(values) > 1 or _was_refused(part[0])):
                self._give_up(url, reply, part[0])  # never for one stray refusal
                break
            if len(part) == 1 or not (is_invalid or reply.status == TOO_LARGE):
                self._judge(url, reply, part, messages)
                break
            pace = self._pace_for(url)
            pace.shrink_to(total_size(part) // 2, SEARCH_SECONDS if is_invalid else LIMIT_SECONDS)
            part = [] if pace.seconds_to_wait else pace.first_turn(part[: len(part) // 2])
        if len(part) < len(messages):
            tried = set(part)
            _postpone_unmarked([m for m in messages if m not in tried], self._paces.get(url))

    def _judge(self, url: URL, reply: Reply, part: list[Message], batch: list[Message]) -> None:
        if 200 <= reply.status < 300:
            self._invalid_in_a_row.pop(part[0].channel, None)
            return
        reason = f"{url.origin()} answered {reply}"
        if reply.status == TOO_LARGE:
            part[0].reject(f"{reason} to this message alone, of {len(part[0].payload):,} bytes")
            self._pace_for(url).stop_shrinking()  # it may have been the only cause
        elif reply.status in self.may_be_one_message:
            if reply.status in INVALID:
                self._pace_for(url).stop_shrinking()  # the search is over
            for message in _unmarked(batch):
                message.fail(f"{_REFUSED}: {reason}")
            raise RequestRefused(reason)
        elif (seconds := min(reply.retry_after, self._max_retry_after)) > 0:
            pace = self._pace_for(url)
            pace.pause(max(seconds, SHORTEST_PAUSE))
            reason += f"; waiting {seconds:g} s for its Retry-After"
            if _is_being_split(batch):
                _wait_out(pace, batch)
            for message in part:
                mark_throttled(message, pace, reason)
        elif 300 <= reply.status < 400:
            raise DestinationError(f"{reason}; redirects are not followed, so give the final URL")
        else:
            raise DestinationError(reason)

    def _blames_a_message(self, reply: Reply, channel: str) -> bool:
        return reply.status in INVALID and self._invalid_in_a_row[channel] < MOST_INVALID_IN_A_ROW

    def _give_up(self, url: URL, reply: Reply, message: Message) -> None:
        message.reject(f"{url.origin()} answered {reply} to this message alone")
        self._pace_for(url).stop_shrinking()
        counts = self._invalid_in_a_row
        counts[message.channel] += 1
        if len(counts) > MOST_CHANNELS_REMEMBERED:
            del counts[next(iter(counts))]

    def _pace_for(self, url: URL) -> UrlPace:
        pace = self._paces.pop(url, None) or UrlPace()
        while self._paces and self._paces[oldest := next(iter(self._paces))].is_over:
            del self._paces[oldest]
        self._paces[url] = pace
        return pace


def _wait_out(pace: UrlPace, messages: list[Message]) -> None:
    if _is_being_split(messages):
        for message in _unmarked(messages):
            message.defer(str(message.last_error))  # which keeps it known as such
        raise NotYet(pace.seconds_to_wait)
    _postpone_unmarked(messages, pace)


def _is_being_split(messages: list[Message]) -> bool:
    """Such a retry may not wait at a gate, where its bad message would rejoin the good ones."""
    return pace_of(messages[0]) is None and _was_refused(messages[0])


def _was_refused(message: Message) -> bool:
    return (message.last_error or "").startswith(_REFUSED)


def _unmarked(messages: list[Message]) -> list[Message]:
    return [m for m in messages if not (m._history and m._history.verdict)]


def _postpone_unmarked(messages: list[Message], pace: RateLimiter | None) -> None:
    for message in _unmarked(messages):
        postpone(message, pace or AT_ONCE)
