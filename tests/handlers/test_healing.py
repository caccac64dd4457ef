"""What HTTP and Kinesis do about failovers, rotated credentials, odd replies and deaf peers."""

import asyncio
import json
import ssl
from collections import Counter
from contextlib import aclosing, suppress

import anyio
import pytest
import trustme
from aiobotocore.config import AioConfig
from aiobotocore.session import AioSession

from batchsender import BatchSenderError, DestinationError, Message, RetryPolicy
from batchsender.handlers import sessions
from batchsender.handlers.aws import client as aws
from batchsender.handlers.http import HttpHandler
from batchsender.handlers.kinesis import KinesisHandler

from ..support.faulty_http import answering, never_reading, response, sockets_to
from ..support.helpers import backends, make_sender, until
from ..support.kinesis import client_options

pytestmark = pytest.mark.anyio

QUICK = RetryPolicy(initial_delay=0.005, max_delay=0.02)
STORED = b'{"Records": [{"ShardId": "shardId-0", "SequenceNumber": "1"}]}'

either_handler = pytest.mark.parametrize("kind", ["http", "kinesis"])


@pytest.fixture
def soon(monkeypatch):
    """Shortens the waits between two replacements."""
    monkeypatch.setattr(sessions, "YOUNG_SECONDS", 0.1)
    monkeypatch.setattr(sessions, "REREAD_SECONDS", 0.05)
    monkeypatch.setattr(aws, "FIRST_RENEWAL_SECONDS", 0.05)


def handler_at(kind, port, scheme="http", **options):
    if kind == "http":
        return HttpHandler(f"{scheme}://127.0.0.1:{port}/")
    return KinesisHandler(
        "clicks", max_record_bytes=10 * 2**20, **client_options(port, scheme) | options
    )


async def call(handler, payload=b"1", channel="clicks", key=None):
    return await handler.send_batch([Message(payload, channel, key=key)], channel)


def server_tls(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context


# Connections


@either_handler
@pytest.mark.parametrize("status", [503, 404])
async def test_a_connection_that_brings_only_errors_is_replaced(soon, kind, status):
    async with (
        answering(lambda number: response(200 if number else status, STORED)) as port,
        make_sender(handler_at(kind, port), retry=QUICK) as sender,
    ):
        sender.enqueue(1, "clicks")
        await until(lambda: sender.sent_message_count == 1, timeout=5)


@either_handler
async def test_an_outage_makes_no_storm_of_connections(kind):
    requests = Counter()

    def reply(number):
        requests[number] += 1
        return response(503)

    async with answering(reply) as port, aclosing(handler_at(kind, port)) as handler:
        began = anyio.current_time()
        for _ in range(100):
            with pytest.raises(DestinationError, match="503"):
                await call(handler)
        assert len(requests) <= 1 + (anyio.current_time() - began)


@backends("asyncio", "uvloop")
@either_handler
async def test_a_timeout_against_a_peer_that_stopped_reading_leaves_no_socket(kind):
    with never_reading() as port:
        async with aclosing(handler_at(kind, port)) as handler:
            sending = asyncio.create_task(call(handler, b"x" * 9_000_000))
            await until(lambda: sockets_to(port))
            await anyio.sleep(0.1)
            sending.cancel()
            await until(lambda: not sockets_to(port), timeout=2)


async def test_a_refusal_from_a_peer_that_reads_no_more_leaves_no_socket():
    async def refuse_early(reader, writer):
        writers.append(writer)
        await reader.readuntil(b"\r\n\r\n")
        await anyio.sleep(0.1)
        writer.write(response(413))

    writers = []
    async with await asyncio.start_server(refuse_early, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        async with aclosing(handler_at("http", port)) as handler:
            with pytest.raises(BatchSenderError, match="413"):
                await call(handler, b"x" * 15_000_000)
            await until(lambda: not sockets_to(port), timeout=2)
        writers[0].transport.abort()


# Replies


@either_handler
@pytest.mark.parametrize(
    "reply",
    [
        response(200, STORED, b"Content-Security-Policy: %b\r\n" % (b"x" * 500_000)),
        response(200, STORED, b"".join(b"Set-Cookie: a%d=b\r\n" % n for n in range(1000))),
        b"HTTP/1.1 103 Early Hints\r\n\r\n" + response(299, STORED),
    ],
    ids=["a large header", "many headers", "an unusual status"],
)
async def test_any_well_formed_2xx_counts(kind, reply):
    async with answering(lambda _: reply) as port, aclosing(handler_at(kind, port)) as handler:
        assert await call(handler) == []


@pytest.mark.parametrize(
    ("kind", "reply"),
    [
        ("http", b"SECRET\r\n\r\n"),
        ("kinesis", b"SECRET\r\n\r\n"),
        ("kinesis", response(200, b"<html>SECRET")),
    ],
)
async def test_an_unreadable_reply_is_named_and_not_quoted(kind, reply):
    async with answering(lambda _: reply) as port, aclosing(handler_at(kind, port)) as handler:
        with pytest.raises(DestinationError, match=r"the reply from .* is unreadable") as caught:
            await call(handler)
    assert "SECRET" not in str(caught.value)


async def test_a_207_is_handed_to_on_failure_and_not_sent_again(dead_letters):
    requests = []
    async with (
        answering(lambda number: requests.append(number) or response(207)) as port,
        make_sender(handler_at("http", port), on_failure=dead_letters) as sender,
    ):
        sender.enqueue_many([1, 2], "clicks")
    assert (len(requests), sender.sent_message_count) == (1, 0)
    assert dead_letters.payloads == [b"1", b"2"]
    assert "207 Multi-Status" in dead_letters.messages[0].last_error


# TLS files


@either_handler
async def test_a_rotated_authority_is_read(soon, kind, tmp_path, monkeypatch, caplog):
    authority, trusted = trustme.CA(), tmp_path / "ca.pem"
    trustme.CA().cert_pem.write_to_path(trusted)
    monkeypatch.setenv("SSL_CERT_FILE", str(trusted))
    monkeypatch.setattr(sessions.system_trust, "context", True)  # so that it is put back
    async with (
        answering(lambda _: response(200, STORED), server_tls(authority)) as port,
        make_sender(handler_at(kind, port, "https", verify=str(trusted)), retry=QUICK) as sender,
    ):
        sender.enqueue(1, "clicks")
        await until(lambda: "CERTIFICATE_VERIFY_FAILED" in caplog.text)
        authority.cert_pem.write_to_path(trusted)
    assert sender.sent_message_count == 1


async def test_a_rotated_client_certificate_is_read(soon, tmp_path, caplog):
    authority, trusted, own = trustme.CA(), tmp_path / "ca.pem", tmp_path / "client.pem"
    authority.cert_pem.write_to_path(trusted)
    trustme.CA().issue_cert("me").private_key_and_cert_chain_pem.write_to_path(own)
    tls = server_tls(authority)
    tls.verify_mode = ssl.CERT_REQUIRED
    authority.configure_trust(tls)
    options = {"verify": str(trusted), "config": AioConfig(client_cert=str(own))}
    async with (
        answering(lambda _: response(200, STORED), tls) as port,
        make_sender(handler_at("kinesis", port, "https", **options), retry=QUICK) as sender,
    ):
        sender.enqueue(1, "clicks")
        await until(lambda: "failed attempt" in caplog.text)
        authority.issue_cert("me").private_key_and_cert_chain_pem.write_to_path(own)
    assert sender.sent_message_count == 1


# AWS


def without_credentials(server):
    return {name: server.options[name] for name in ("endpoint_url", "region_name")}


def signed_with(server):
    """The access key and the region of each request."""
    scopes = [each["headers"]["Authorization"].split("=")[1].split("/") for each in server.requests]
    return [(scope[0], scope[2]) for scope in scopes]


@pytest.mark.parametrize(
    ("source", "has_session"), [("file", False), ("file", True), ("environment", False)]
)
async def test_rotated_credentials_are_read_after_a_refusal(
    soon, fake_kinesis, tmp_path, monkeypatch, source, has_session
):
    def rotate_to(key):
        if source == "file":
            path.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=x\n")
        else:
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "x")

    path = tmp_path / "credentials"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path))
    rotate_to("OLD")
    session = AioSession() if has_session else None
    handler = KinesisHandler("clicks", session=session, **without_credentials(fake_kinesis))
    async with make_sender(handler, retry=QUICK) as sender:
        await sender.send(1, "clicks")
        fake_kinesis.fail_requests("ExpiredTokenException")
        rotate_to("NEW")
        sender.enqueue(2, "clicks")
        await until(lambda: signed_with(fake_kinesis)[-1][0] == "NEW", timeout=5)
        fake_kinesis.reply = None
    assert fake_kinesis.stored == [b"1", b"2"]


async def test_credentials_that_the_user_gave_a_session_stay_after_a_refusal(
    soon, fake_kinesis, monkeypatch
):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "ANOTHER")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "x")
    session = AioSession()
    session.set_credentials("MINE", "x")
    fake_kinesis.fail_requests("AccessDeniedException")
    handler = KinesisHandler("clicks", session=session, **without_credentials(fake_kinesis))
    async with aclosing(handler):
        for _ in range(2):
            with pytest.raises(DestinationError):
                await call(handler)
            await anyio.sleep(0.06)
    assert [key for key, _ in signed_with(fake_kinesis)] == ["MINE", "MINE"]


async def test_replacing_a_refused_client_cuts_off_no_other_call(soon):
    async def serve(reader, writer):
        is_slow = b"slow" in await reader.readuntil(b"Stream") + await reader.readuntil(b"}")
        if is_slow:
            arrived.set()
            await may_answer.wait()
        writer.write(response(200 if is_slow else 403, STORED, b"Connection: close\r\n"))
        writer.close()

    arrived, may_answer = asyncio.Event(), asyncio.Event()
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        async with aclosing(KinesisHandler(**client_options(port))) as handler:
            slow = asyncio.create_task(call(handler, channel="slow"))
            await arrived.wait()
            for _ in range(3):
                with suppress(DestinationError):
                    await call(handler, channel="denied")
                await anyio.sleep(0.11)
            may_answer.set()
            assert await slow == []


@pytest.mark.parametrize("default_region", [None, "us-east-1"])
async def test_each_arn_gives_its_region(fake_kinesis, default_region):
    handler = KinesisHandler(**fake_kinesis.options | {"region_name": default_region})
    async with make_sender(handler) as sender:
        for region in ("eu-west-1", "ap-south-1"):
            await sender.send(1, f"arn:aws:kinesis:{region}:123456789012:stream/clicks")
    assert [region for _, region in signed_with(fake_kinesis)] == ["eu-west-1", "ap-south-1"]


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("The region doesn't match the ARN's", "The region doesn't match the ARN's"),
        (
            "Value 's3cret\n' at 'x' at 'records.1.member.data' failed: too long",
            "'records.1.member.data' failed: too long",
        ),
        ("The key s3cret-key is not allowed", "quote a record"),
        ("Cannot take s3cret-payload", "quote a record"),
        ("Cannot take czNjcmV0LXBheWxvYWQ=", "quote a record"),
    ],
)
async def test_awss_explanation_is_kept_unless_it_quotes_a_record(text, kept):
    body = json.dumps({"__type": "InvalidArgumentException", "message": text}).encode()
    async with (
        answering(lambda _: response(400, body)) as port,
        aclosing(handler_at("kinesis", port)) as handler,
    ):
        with pytest.raises(BatchSenderError, match=kept) as caught:
            await call(handler, b"s3cret-payload", key="s3cret-key")
    assert "s3cret" not in str(caught.value)
