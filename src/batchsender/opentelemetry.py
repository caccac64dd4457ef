"""OpenTelemetry: a span for each batch, and the caller's trace context in each message."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, cast

from ._core.codec import Codec
from ._core.errors import needs_extra
from ._core.handler import MessageHandler, find_bug
from ._core.message import ADDED_HEADERS, Format, Message
from ._core.runtime.tasks import current_task
from ._core.runtime.wrapper import HandlerWrapper

with needs_extra("opentelemetry"):
    from opentelemetry import propagate, trace
    from opentelemetry.context import Context
    from opentelemetry.propagators.textmap import TextMapPropagator

__all__ = ["TracedHandler"]

MOST_LINKS = 128  # as many as the SDK keeps by default

Headers = Mapping[str, Any] | None


class TracedHandler(HandlerWrapper):
    """Wraps a handler, to make a span for each batch and put trace context in each message.

    Args:
        handler: The handler that does the sending.
        tracer_provider: By default the global provider, even one that is set later.
        propagator: By default the global propagator, even one that is set later.
        system: The kind of destination, in place of the handler's `messaging_system`.
    """

    def __init__(
        self,
        handler: MessageHandler,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        propagator: TextMapPropagator | None = None,
        system: str | None = None,
    ) -> None:
        super().__init__(handler)
        if handler.codec is not None and handler.codec.carries_headers:
            self.codec = _TracedCodec(handler.codec, self._with_context)
        if system is not None:
            self.messaging_system = system
        self._tracer = trace.get_tracer("batchsender", tracer_provider=tracer_provider)
        self._propagator = propagator
        self._span_at_start: trace.Span | None = None

    def check(self, message: Message) -> None:
        message.headers = self._with_context(message.headers)
        self.inner.check(message)

    async def open(self) -> None:
        self._span_at_start = trace.get_current_span()
        await super().open()

    async def send_batch(self, messages: list[Message], channel: str) -> Iterable[Message]:
        destination = self.destination_name(channel)
        with self._tracer.start_as_current_span(
            f"send {destination}",
            context=Context(),  # a batch has many causes, so it has links and no parent
            kind=trace.SpanKind.CLIENT,
            links=self._links(messages),
            attributes={
                "messaging.system.name": self.messaging_system or "batchsender",
                "messaging.operation.name": "send",
                "messaging.operation.type": "send",
                "messaging.destination.name": destination,
                "messaging.batch.message_count": len(messages),
                "batchsender.channel": channel,
            },
            # An exception's own words may quote a payload.
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                returned = await super().send_batch(messages, channel)
            except BaseException as error:
                _show_error(span, _name_of(type(error)), "the handler call did not return")
                raise
            if span.is_recording():
                _show_outcome(span, messages, returned)
            return returned

    def _with_context(self, headers: Headers) -> Headers:
        # The sender's tasks inherit the span of start(), which caused none of their messages.
        if current_task.get() is not None and trace.get_current_span() is self._span_at_start:
            return headers
        propagator = self._propagator or propagate.get_global_textmap()
        fields = _fields_of(propagator)
        callers = fields.intersection(map(str.lower, headers)) if headers else frozenset()
        if callers - {"baggage"}:  # half of their context and half of ours would be neither
            return headers
        context: dict[str, str] = {}
        propagator.inject(context)
        # An undeclared field would look like the caller's own to a destination with no headers.
        allowed = fields - callers
        added = {name: value for name, value in context.items() if name.lower() in allowed}
        return {**headers, **added} if headers else added or None

    def _links(self, messages: list[Message]) -> list[trace.Link]:
        propagator = self._propagator or propagate.get_global_textmap()
        fields = _fields_of(propagator)
        carriers: dict[tuple[tuple[str, str], ...], None] = {}
        for message in messages:
            if message.headers and (carrier := _pick(fields, message.headers)):
                carriers[carrier] = None
                if len(carriers) == MOST_LINKS:
                    break
        links = {}
        for carrier in carriers:
            context = propagator.extract(dict(carrier), Context())
            cause = trace.get_current_span(context).get_span_context()
            if cause.is_valid:
                links[cause.trace_id, cause.span_id] = trace.Link(cause)
        return list(links.values())


class _TracedCodec(Codec):
    """A codec that carries headers needs them early: `encode` runs before `check`."""

    carries_headers = True

    def __init__(self, codec: Codec, with_context: Callable[[Headers], Headers]) -> None:
        self._codec = codec
        self._with_context = with_context

    def encode(self, payload: Any, headers: Headers) -> tuple[bytes, Format]:
        return self._codec.encode(payload, self._with_context(headers))


@lru_cache(maxsize=16)
def _fields_of(propagator: TextMapPropagator) -> frozenset[str]:
    """Its header names in lower case. A destination with no headers leaves them out."""
    names = frozenset(name.lower() for name in propagator.fields)
    ADDED_HEADERS.update(propagator.fields, names)
    return names


def _pick(fields: frozenset[str], headers: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    """Only text: a propagator may raise for anything else, and that would fail the batch."""
    pairs = [(name.lower(), value) for name, value in headers.items() if isinstance(value, str)]
    return tuple([pair for pair in pairs if pair[0] in fields])


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def _show_outcome(span: trace.Span, messages: list[Message], returned: object) -> None:
    """Only reads: the sender may have stopped waiting for this call and given its messages up."""
    if find_bug(messages, returned):
        _show_error(span, "rejected", "the handler did not return the messages that failed")
        return
    verdicts = Counter(each.verdict or "failed" for each in cast("list[Message]", returned))
    for verdict, count in verdicts.items():
        span.set_attribute(f"batchsender.batch.{verdict}_count", count)
    del verdicts["postponed"]  # not tried
    if verdicts:
        [(commonest, _)] = verdicts.most_common(1)
        _show_error(span, commonest, f"{verdicts.total()} of {len(messages)} messages failed")


def _show_error(span: trace.Span, kind: str, description: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(trace.StatusCode.ERROR, description)
