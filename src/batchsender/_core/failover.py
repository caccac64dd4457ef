"""A handler that sends to a second destination while the first is failing."""

import logging
from contextlib import suppress
from functools import cache, partial
from math import inf

import anyio

from .binding import HandlerBinding, check_handler
from .codec import Codec, JsonCodec, is_built_in
from .errors import ConfigurationError, DestinationError
from .forks import renew_after_fork
from .handler import MessageHandler, clear_marks, describe, mark_failed, marked, read_outcome
from .log_throttle import log_safely
from .message import Message, count_within, history_of
from .runtime.adapters import payload_type_of
from .runtime.wrapper import HandlerWrapper

#: A primary that has never answered gets this long for a call. No other call gets longer,
#: unless `after` is.
FIRST_CALL_SECONDS = 25.0
#: No probe holds up its batch for longer than this.
LONGEST_PROBE_SECONDS = 20.0
#: At the start, messages for the primary wait no longer than this for the secondary to open.
SECONDARY_OPEN_SECONDS = 1.0

_ORDERINGS = ("kept", "resend_after_failure", "one_per_key")  # The strictest is last.
_logger = logging.getLogger("batchsender.failover")


class Failover(HandlerWrapper):
    """A handler that sends to `secondary` once `primary` has failed for `after` seconds.

    A message that either handler delivers counts as sent. While the secondary is in use, one
    message now and then goes to the primary as a probe. A probe that succeeds brings all traffic
    back.

    The attribute `is_failed_over` says whether the secondary is in use. `Failover` opens and closes
    both handlers. It runs in the event loop's thread.

    Raises:
        ConfigurationError: An argument is not a handler, both are the same handler, or `after` is
            negative.
    """

    def __init__(
        self, primary: MessageHandler, secondary: MessageHandler, after: float = 5
    ) -> None:
        super().__init__(primary)
        check_handler(secondary)
        if primary is secondary:
            raise ConfigurationError("a Failover needs two handlers, and these are the same one")
        if not isinstance(after, int | float) or not 0 <= after < inf:
            raise ConfigurationError(f"after={after!r} is not valid; use 0 or more seconds")
        self.after = after
        self.codec = _codec_for(primary, secondary)
        self.ordering = max(primary.ordering, secondary.ordering, key=_ORDERINGS.index)
        self.partitions_by_key = primary.partitions_by_key or secondary.partitions_by_key
        self.sqlite_file = primary.sqlite_file or secondary.sqlite_file
        self._primary = _Side(primary, self.codec)
        self._secondary = _Side(secondary, self.codec)
        self._reset()
        renew_after_fork(self._reset)

    def _reset(self) -> None:
        #: Whether the secondary is in use.
        self.is_failed_over = False
        #: The calls of the primary that are running, each with how long it may stay silent.
        self._calls: dict[anyio.CancelScope, float] = {}
        self._probe_at = inf
        self._probe_seconds = 0.0
        self._primary.reset()
        self._secondary.reset()

    def check(self, message: Message) -> None:
        """The primary decides. A message that the secondary cannot take waits for the primary."""
        if self._primary.takes_the_same_bytes:
            self.inner.check(message)
        else:
            self._primary.fit(message)

    async def open(self) -> None:
        """Either may be down. One that has not opened is opened before its next call."""
        errors = [
            await self._primary.try_to_open(max(self.after, SECONDARY_OPEN_SECONDS)),
            await self._secondary.try_to_open(SECONDARY_OPEN_SECONDS),
        ]
        if errors[0] and errors[1]:
            raise errors[0]
        if errors[1]:
            log_safely(_logger, logging.WARNING, "the secondary did not open: %s", errors[1])

    async def aclose(self) -> None:
        self._reset()
        try:
            await self._primary.handler.aclose()
        finally:
            await self._secondary.handler.aclose()

    def why_blocked(self) -> str | None:
        return (self._secondary if self.is_failed_over else self._primary).handler.why_blocked()

    async def send_batch(self, messages: list[Message], channel: str) -> list[Message]:
        clear_marks(messages)
        unsent = messages
        if not self.is_failed_over:
            await self._send_to_the_primary(messages, channel)
            if not self.is_failed_over:
                return marked(messages)
            unsent = [each for each in marked(messages) if each.verdict != "rejected"]
        elif anyio.current_time() >= max(self._probe_at, self._primary.paused_until):
            unsent = messages[1:] if await self._probe(messages[0], channel) else messages
        clear_marks(unsent)
        try:
            if self.is_failed_over:
                await self._send_to(self._secondary, unsent, channel)
            else:
                await self._send_to_the_primary(unsent, channel)
        except Exception as error:
            if len(unsent) == len(messages):
                raise
            mark_failed(unsent, error)  # To raise would send the others again too.
        return marked(messages)

    async def _send_to_the_primary(self, messages: list[Message], channel: str) -> None:
        """A call that stays silent is cancelled, or such calls would come to hold every slot."""
        patience = self._primary.patience_for(len(messages), self.after)
        with anyio.move_on_after(patience) as scope:
            self._calls[scope] = patience
            try:
                await self._send_to(self._primary, messages, channel)
            finally:
                self._calls.pop(scope, None)
        if scope.cancelled_caught:
            mark_failed(messages, DestinationError("the primary does not answer"))
        if self._primary.failing_since == inf:  # It answers, so its other calls are only slow.
            for other, seconds in self._calls.items():
                other.deadline = anyio.current_time() + seconds
        self._fail_over_if_due()

    async def _send_to(self, side: "_Side", messages: list[Message], channel: str) -> None:
        """A pause that one side asks for must not also keep messages from the other."""
        now = anyio.current_time()
        longest_wait = max(self.after / 2, 0.1)
        if side.paused_until > now:
            for message in messages:
                message.postpone(min(side.paused_until - now, longest_wait))
            return
        try:
            await side.send(messages, channel, must_check=side is self._secondary)
        except Exception as error:
            if side.paused_until <= now and not (
                side is self._primary and self._fail_over_if_due()
            ):
                raise
            pause = min(side.paused_until - anyio.current_time(), longest_wait)
            for message in messages:
                if message.verdict != "rejected":
                    message.defer(describe(error), max(pause, 0))
        if side.failing_since < inf:
            for history in map(history_of, marked(messages)):
                history.retry_after = history.retry_after and min(history.retry_after, longest_wait)

    def _fail_over_if_due(self) -> bool:
        """Return whether the secondary is in use."""
        now = anyio.current_time()
        if not self.is_failed_over and now - self._primary.failing_since >= self.after:
            self.is_failed_over = True
            self._probe_seconds = max(self.after, 1.0, 2 * (self._primary.usual_seconds or 0))
            self._probe_at = now + self.after
            reason = self._primary.last_error or "it does not answer"
            log_safely(_logger, logging.WARNING, "sending to the secondary: %s", reason)
        return self.is_failed_over

    async def _probe(self, message: Message, channel: str) -> bool:
        """Return whether the primary has taken or rejected the message, and so is in use again."""
        # It gets a copy, since a thread that is left behind could mark the message much later.
        copy = message.copy()
        began_at, self._probe_at = anyio.current_time(), inf
        has_answered = False
        try:
            with anyio.move_on_after(min(self._probe_seconds, LONGEST_PROBE_SECONDS)) as scope:
                with suppress(Exception):
                    await self._primary.send([copy], channel)
                    has_answered = copy.verdict in (None, "rejected")
            if scope.cancelled_caught:  # It may be slow, and not hung.
                self._probe_seconds = min(2 * self._probe_seconds, LONGEST_PROBE_SECONDS)
        finally:
            # A probe holds up its batch, so probes that hang get a tenth of the time at most.
            now = anyio.current_time()
            self._probe_at = now + max(self.after, 1.0, 9 * (now - began_at))
        if has_answered:
            if copy.verdict:
                message.mark_like(copy)
            self.is_failed_over = False
            log_safely(_logger, logging.WARNING, "sending to the primary again")
        return has_answered

    def __repr__(self) -> str:
        return f"Failover({self.inner!r}, {self._secondary.handler.inner!r}, after={self.after})"


def _waits_for_its_own_place(message: Message) -> bool:
    return message.verdict == "deferred" and bool(history_of(message).retry_after)


def _codec_for(primary: MessageHandler, secondary: MessageHandler) -> Codec | None:
    """The primary's, unless a codec of the user's own needs the payload as it was enqueued."""
    codecs = [each for each in (primary.codec, secondary.codec) if each is not None]
    return (
        primary.codec if primary.codec is secondary.codec or all(map(is_built_in, codecs)) else None
    )


class _Side:
    """Owns one of the two handlers: whether it is open, and since when it has been failing."""

    def __init__(self, handler: MessageHandler, shared_codec: Codec | None) -> None:
        self.handler = HandlerWrapper(handler)
        payload_type = cache(partial(payload_type_of, handler))
        self._binding = HandlerBinding(handler, type_of=lambda channel: payload_type())
        self._has_custom_codec = handler.codec is not None and not is_built_in(handler.codec)
        are_both_json = type(handler.codec) is JsonCodec and type(shared_codec) is JsonCodec
        self.takes_the_same_bytes = handler.codec is shared_codec or are_both_json

    def reset(self) -> None:
        self._is_open = False
        self._opening: anyio.Lock | None = None
        self.failing_since = inf
        self.paused_until = -inf
        self.last_error: str | None = None
        #: What its latest good call took, and when that ended.
        self.usual_seconds: float | None = None
        self._answered_at = -inf
        self._usual_count = 1

    def patience_for(self, count: int, least: float) -> float:
        """How long a call of that many messages may stay silent: four times the usual."""
        expected = FIRST_CALL_SECONDS
        if self.usual_seconds is not None:
            expected = 4 * self.usual_seconds * max(1, count / self._usual_count)
        return max(least, 1.0, min(expected, FIRST_CALL_SECONDS), 2 * (self.usual_seconds or 0))

    async def try_to_open(self, seconds: float) -> Exception | None:
        """Return why it did not open, unless it only needs more time."""
        began_at = anyio.current_time()
        try:
            with anyio.move_on_after(seconds):
                await self._ensure_open()
        except Exception as error:
            self._record_failure(began_at, describe(error))
            return error
        return None

    async def _ensure_open(self) -> None:
        self._opening = self._opening or anyio.Lock()
        async with self._opening:
            if not self._is_open:
                try:
                    await self.handler.open()
                except Exception as error:
                    raise DestinationError(f"opening the handler: {describe(error)}") from error
                self._is_open = True

    def fit(self, message: Message) -> Message:
        """A copy in this handler's own encoding. Raises if the handler cannot take it."""
        copy = message.copy()
        history = copy._history
        if (
            self._has_custom_codec
            and history
            and (history.has_custom_encoding or history.encoded_form)
        ):
            # It is a dead letter that such a codec has encoded already.
            copy.payload, copy.format = history.encoded_form or (copy.payload, copy.format)
        elif copy.format is not None and not self.takes_the_same_bytes:
            copy.payload = self._binding.decode(copy.payload, copy.format, copy.channel)
            copy.format = None
        return self._binding.adopt(copy)

    async def send(self, messages: list[Message], channel: str, must_check: bool = False) -> None:
        """Mark what is not delivered, or raise as the handler did.

        `must_check` means that `enqueue` has not asked this handler about the messages.
        """
        if not messages:
            return
        began_at = anyio.current_time()
        try:
            if not self._is_open:
                await self._ensure_open()
            if self.takes_the_same_bytes and not must_check:
                await self._call(messages, channel)
            else:
                await self._send_copies(messages, channel)
        except BaseException as error:  # A timeout is a failure too.
            if isinstance(error, DestinationError) and error.retry_after:
                self.paused_until = anyio.current_time() + error.retry_after
            is_error = isinstance(error, Exception)
            self._record_failure(began_at, describe(error) if is_error else None)
            raise
        self._record_answer(messages, began_at)

    async def _call(self, messages: list[Message], channel: str) -> None:
        read_outcome(messages, await self.handler.send_batch(messages, channel), None)

    async def _send_copies(self, messages: list[Message], channel: str) -> None:
        """They go in as many calls as this handler's limits need, until one fails."""
        originals = {}
        held_keys = set()
        for message in messages:
            try:
                if message.key in held_keys:
                    message.postpone()  # On an ordered channel it then waits for the earlier one.
                else:
                    originals[self.fit(message)] = message
            except Exception as error:
                message.defer(f"it waits for the primary: {describe(error)}", 1)
                held_keys.add(message.key)
        copies, handler = list(originals), self.handler
        while batch := copies[: handler.max_batch_messages]:
            del batch[count_within(batch, handler.max_batch_bytes) :]
            is_first = len(copies) == len(originals)
            del copies[: len(batch)]
            try:
                await self._call(batch, channel)
            except Exception as error:
                if is_first:
                    raise
                read_outcome(batch, None, error)  # The earlier calls have delivered theirs.
            if unsent := marked(batch):
                for copy in unsent:
                    originals[copy].mark_like(copy)
                if any(copy.verdict != "rejected" for copy in unsent):
                    for copy in copies:
                        originals[copy].postpone()
                    return

    def _record_answer(self, messages: list[Message], began_at: float) -> None:
        unsent = [each for each in marked(messages) if each.verdict != "rejected"]
        if self.handler.has_several_destinations:  # It answered, if only to turn one key away.
            unsent = [each for each in unsent if not _waits_for_its_own_place(each)]
        if len(unsent) < len(messages):
            self._answered_at = anyio.current_time()
            self.usual_seconds = self._answered_at - began_at
            self._usual_count = len(messages)
            self.failing_since = inf
        elif any(each.verdict != "postponed" for each in unsent):
            self._record_failure(began_at, unsent[0].last_error)

    def _record_failure(self, began_at: float, reason: str | None) -> None:
        self.failing_since = min(self.failing_since, max(began_at, self._answered_at))
        self.last_error = reason
