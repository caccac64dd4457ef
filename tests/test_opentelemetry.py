import json
import threading

import anyio
import anyio.to_thread
import pytest
from opentelemetry import trace
from opentelemetry.propagators.textmap import TextMapPropagator
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from batchsender import (
    Codec,
    ConfigurationError,
    CustomMessageHandler,
    EncodeError,
    Format,
    JsonCodec,
    MessageHandler,
    MessageTooLarge,
)
from batchsender.handlers.kinesis import KinesisHandler
from batchsender.handlers.rabbitmq import RabbitMQHandler
from batchsender.opentelemetry import TracedHandler
from batchsender.testing import FakeHandler

from .support.helpers import backends, make_sender, run_program

pytestmark = pytest.mark.anyio

THEIRS = f"00-{'a' * 32}-{'b' * 16}-01"


class Tracing:
    def __init__(self):
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("app").start_as_current_span

    def wrap(self, handler, **options):
        return TracedHandler(handler, tracer_provider=self.provider, **options)

    @property
    def batches(self):
        spans = self.exporter.get_finished_spans()
        return [span for span in spans if span.instrumentation_scope.name == "batchsender"]


@pytest.fixture
def tracing():
    return Tracing()


def traceparent(span):
    context = span.get_span_context()
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"


def linked(span):
    return [link.context.span_id for link in span.links]


class Envelope(Codec):
    carries_headers = True

    def encode(self, payload, headers):
        return json.dumps([payload, headers]).encode(), Format("application/json")


class OtherPropagator(TextMapPropagator):
    fields = frozenset({"X-Other-Trace"})

    def inject(self, carrier, context=None, setter=None):
        carrier.update({"X-Other-Trace": "7", "x-undeclared": "8"})

    def extract(self, carrier, context=None, getter=None):
        return context


@backends("asyncio", "trio")
async def test_every_way_in_carries_the_callers_context(tracing, sink):
    async with make_sender(tracing.wrap(sink)) as sender:
        with tracing.span("request") as request:
            for _ in range(20):  # enough to get a lease
                sender.enqueue("enqueue", "a")
            sender.enqueue_many(["many", "more"], "a")
            await sender.put("put", "a")
            await sender.send("send", "a")
            await anyio.to_thread.run_sync(sender.put_blocking, "blocking", "a")
        sender.enqueue("outside", "a")
    expected = [{"traceparent": traceparent(request)}] * 25 + [None]
    assert [message.headers for message in sink.messages] == expected


async def test_the_callers_headers_are_kept_and_not_changed(tracing, sink):
    headers = {"tenant": 7}
    async with make_sender(tracing.wrap(sink)) as sender:
        with tracing.span("request") as request:
            sender.enqueue(1, "a", headers=headers)
    assert sink.messages[0].headers == {"tenant": 7, "traceparent": traceparent(request)}
    assert headers == {"tenant": 7}


@pytest.mark.parametrize("name", ["traceparent", "Traceparent"])
async def test_the_callers_own_traceparent_wins_whole(tracing, sink, name):
    ours = trace.SpanContext(1, 2, False, trace_state=trace.TraceState([("vendor", "x")]))
    async with make_sender(tracing.wrap(sink)) as sender:
        with trace.use_span(trace.NonRecordingSpan(ours)):
            sender.enqueue(1, "a", headers={name: THEIRS})
    assert sink.messages[0].headers == {name: THEIRS}
    assert linked(tracing.batches[0]) == [int("b" * 16, 16)]


@pytest.mark.parametrize("value", [7, b"\xff", None, "nonsense", [{}]])
async def test_a_senseless_traceparent_fails_no_batch(tracing, sink, value):
    async with make_sender(tracing.wrap(sink)) as sender:
        sender.enqueue(1, "a", headers={"traceparent": value})
    assert (sink.batches, linked(tracing.batches[0])) == ([[1]], [])


async def test_a_batch_is_a_root_span_with_a_link_for_each_cause(tracing, sink):
    sender, causes = make_sender(tracing.wrap(sink)), []
    for _ in range(2):
        with tracing.span("request") as request:
            sender.enqueue_many([1, 2], "orders")
            causes.append(request.get_span_context().span_id)
    with tracing.span("startup"):
        await sender.start()
    await sender.aclose()
    [span] = tracing.batches
    assert (span.name, span.kind, span.parent) == ("send orders", trace.SpanKind.CLIENT, None)
    assert (linked(span), span.status.is_unset) == (causes, True)
    assert span.attributes == {
        "messaging.system.name": "batchsender",
        "messaging.operation.name": "send",
        "messaging.operation.type": "send",
        "messaging.destination.name": "orders",
        "messaging.batch.message_count": 4,
        "batchsender.channel": "orders",
    }


async def test_links_are_bounded(tracing, sink):
    async with make_sender(tracing.wrap(sink)) as sender:
        for number in range(1, 301):
            sender.enqueue(1, "a", headers={"traceparent": f"00-{number:032x}-{number:016x}-01"})
    [span] = tracing.batches
    assert (len(span.links), span.dropped_links) == (128, 0)


async def test_a_partial_failure_shows_and_the_retry_has_its_own_span(tracing, sink):
    sink.fail("secret b")
    sink.reject("secret c")
    async with make_sender(tracing.wrap(sink)) as sender:
        sender.enqueue_many(["secret a", "secret b", "secret c"], "a")
    first, retry = tracing.batches
    assert first.status.description == "2 of 3 messages failed"
    assert first.attributes["batchsender.batch.failed_count"] == 1
    assert first.attributes["batchsender.batch.rejected_count"] == 1
    assert "secret" not in first.to_json()
    assert (retry.status.is_unset, sink.payloads) == (True, ["secret a", "secret b"])


async def test_an_exception_shows_only_its_type(tracing, sink):
    sink.raise_error(ValueError("cannot store secret"))
    async with make_sender(tracing.wrap(sink)) as sender:
        sender.enqueue("secret", "a")
    span = tracing.batches[0]
    assert (span.status.is_ok, span.attributes["error.type"]) == (False, "ValueError")
    assert "secret" not in span.to_json()


async def test_a_call_that_times_out_shows_as_an_error(tracing, sink):
    sink.hang()
    async with make_sender(tracing.wrap(sink), handler_timeout=1) as sender:
        sender.enqueue(1, "a")
    assert [span.status.is_ok for span in tracing.batches] == [False, True]


async def test_failures_may_come_from_a_generator(tracing):
    async def fail_once(messages, channel):
        return (message for message in messages if not message.retry_count)

    async with make_sender(tracing.wrap(CustomMessageHandler(fail_once))) as sender:
        sender.enqueue(1, "a")
    assert [span.status.is_ok for span in tracing.batches] == [False, True]


@pytest.mark.parametrize("answer", [None, "ok", [1]])
async def test_a_wrong_answer_shows_and_is_still_the_handlers_bug(tracing, dead_letters, answer):
    async def ship(messages, channel):
        return answer

    handler = tracing.wrap(CustomMessageHandler(ship))
    async with make_sender(handler, on_failure=dead_letters) as sender:
        sender.enqueue(1, "a")
    assert tracing.batches[0].attributes["error.type"] == "rejected"
    assert dead_letters.payloads == [1]


@backends("asyncio", "trio")
async def test_all_that_a_blocking_handler_declares_is_passed_on(tracing):
    events = []

    class Blocking(MessageHandler):
        max_batch_messages, max_batch_bytes, max_message_bytes = 2, 100, 5
        codec, ordering = JsonCodec(), "one_per_key"

        def open(self):
            events.append("open")

        def aclose(self):
            events.append("close")

        def why_blocked(self):
            return "on strike"

        def send_batch(self, messages, channel):
            assert threading.current_thread() is not threading.main_thread()
            with tracing.span("insert") as insert:
                events.append((len(messages), insert.parent.span_id))
            return []

    handler = tracing.wrap(Blocking())
    async with make_sender(handler, max_concurrency=1) as sender:
        sender.enqueue_many([1, 2, 3], "a")
        with pytest.raises(MessageTooLarge):
            sender.enqueue(123456, "a")
    first, second = [span.context.span_id for span in tracing.batches]
    assert events == ["open", (2, first), (1, second), "close"]
    assert (handler.ordering, handler.max_batch_bytes) == ("one_per_key", 100)
    assert handler.why_blocked() == "on strike"


def test_a_function_is_refused_with_the_remedy():
    with pytest.raises(ConfigurationError, match="GlobalMessageHandler"):
        TracedHandler(print)


@pytest.mark.parametrize("codec", [None, JsonCodec()])
async def test_a_traced_on_failure_does_not_add_the_span_of_start(tracing, sink, codec):
    sink.reject(1)
    dead_letters = FakeHandler(codec=codec)
    with tracing.span("startup"):
        sender = make_sender(sink, on_failure=tracing.wrap(dead_letters))
        async with sender:
            sender.enqueue(1, "a")
    assert [message.headers for message in dead_letters.messages] == [None]


def test_with_no_sdk_nothing_is_added_until_a_global_provider_is_set():
    program = """
        import asyncio, sys
        from batchsender import QueueMessageSender
        from batchsender.testing import FakeHandler
        assert "opentelemetry" not in sys.modules
        from batchsender.opentelemetry import TracedHandler
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export

        async def main():
            sender, sink = QueueMessageSender(), FakeHandler()
            sender.add_message_handler(TracedHandler(sink))
            async with sender:
                await sender.send(1, "before")
                provider = TracerProvider()
                exporter = export.ConsoleSpanExporter(formatter=lambda span: span.name + ";")
                provider.add_span_processor(export.SimpleSpanProcessor(exporter))
                trace.set_tracer_provider(provider)
                await sender.send(2, "after")
            print(sink.messages[0].headers)

        asyncio.run(main())
    """
    assert run_program(program).stdout == "send after;None\n"


@backends("asyncio")
async def test_the_traceparent_reaches_rabbitmq(tracing, rabbitmq):
    queue = rabbitmq.declare()
    async with make_sender(
        tracing.wrap(RabbitMQHandler(rabbitmq.url, routing_key=queue))
    ) as sender:
        with tracing.span("request") as request:
            sender.enqueue({"n": 1}, "orders")
    [(properties, body)] = rabbitmq.drain(queue)
    assert (properties.headers, body) == ({"traceparent": traceparent(request)}, b'{"n":1}')
    span = tracing.batches[-1]
    assert (span.name, span.attributes["messaging.system.name"]) == (f"send {queue}", "rabbitmq")


@backends("asyncio")
@pytest.mark.parametrize("propagator", [None, OtherPropagator()])
async def test_kinesis_takes_traced_messages_bare(tracing, kinesalite, propagator):
    stream = kinesalite.create_stream()
    handler = tracing.wrap(KinesisHandler(stream, **kinesalite.options), propagator=propagator)
    async with make_sender(handler) as sender:
        with tracing.span("request"):
            sender.enqueue({"n": 1}, "clicks")
            with pytest.raises(EncodeError):
                sender.enqueue({"n": 2}, "clicks", headers={"tenant": "7"})
    assert kinesalite.bodies(stream) == [b'{"n":1}']
    span = tracing.batches[-1]
    assert (span.name, span.attributes["messaging.system.name"]) == (
        f"send {stream}",
        "aws.kinesis",
    )


@backends("asyncio")
async def test_a_codec_can_carry_the_context_to_kinesis(tracing, kinesalite):
    stream = kinesalite.create_stream()
    handler = tracing.wrap(KinesisHandler(codec=Envelope(), **kinesalite.options))
    async with make_sender(handler) as sender:
        with tracing.span("request") as request:
            sender.enqueue(1, stream)
    [body] = kinesalite.bodies(stream)
    assert json.loads(body) == [1, {"traceparent": traceparent(request)}]


@backends("asyncio")
async def test_a_kinesis_on_failure_takes_traced_messages(tracing, kinesalite, sink):
    stream = kinesalite.create_stream()
    sink.reject("a")
    on_failure = KinesisHandler(stream, **kinesalite.options)
    async with make_sender(tracing.wrap(sink), on_failure=on_failure) as sender:
        with tracing.span("request"):
            sender.enqueue("a", "clicks")
    assert kinesalite.bodies(stream) == [b"a"]
