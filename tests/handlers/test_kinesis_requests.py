"""Most PutRecords requests bypass botocore. They must be what botocore itself would send."""

import asyncio
import functools
import json
import time
import uuid
from contextlib import AsyncExitStack, aclosing, contextmanager
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
import wrapt
from aiobotocore.client import AioBaseClient
from aiobotocore.config import AioConfig
from aiobotocore.credentials import AioRefreshableCredentials
from aiobotocore.endpoint import AioEndpoint
from aiobotocore.session import AioSession
from botocore import UNSIGNED
from botocore.handlers import BUILTIN_HANDLERS, disable_signing
from hypothesis import given, settings
from hypothesis import strategies as st

from batchsender import BatchSenderError
from batchsender.handlers.kinesis import wire
from batchsender.handlers.kinesis.client import KinesisClient

from ..support.kinesis import CREDENTIALS, FakeKinesis

ARN = "arn:aws:kinesis:us-east-1:123456789012:stream/clicks"


@pytest.fixture(autouse=True, scope="module")
def without_motos_hook():
    """Importing moto hooks every new session, which would send all requests through botocore."""
    hooks = [hook for hook in BUILTIN_HANDLERS if not hook[1].__module__.startswith("moto")]
    with mock.patch("botocore.handlers.BUILTIN_HANDLERS", hooks):
        yield


@pytest.fixture
def botocore_calls(monkeypatch):
    """A list that grows by one for each request that botocore builds."""
    calls, make_request = [], AioEndpoint.make_request

    def counting(endpoint, operation, request):
        calls.append(operation.name)
        return make_request(endpoint, operation, request)

    monkeypatch.setattr(AioEndpoint, "make_request", counting)
    return calls


def client_of(server, session=None, **options):
    return aclosing(KinesisClient(session, server.options | options))


async def put(client, stream="clicks", times=1):
    for _ in range(times):
        await client.put_records(stream, [b"data"], ["key"])


def header_of_each(server, name):
    return [request["headers"].get(name) for request in server.requests]


@contextmanager
def clocks_at(moment):
    with (
        mock.patch("botocore.auth.get_current_datetime", return_value=moment),
        mock.patch.object(time, "gmtime", return_value=moment.timetuple()),
    ):
        yield


WORDS = st.text("ABCXYZabcxyz0189+/=", min_size=1, max_size=40)
OPTIONS = st.fixed_dictionaries(
    {
        "region_name": st.sampled_from(["us-east-1", "eu-west-1", "cn-north-1"]),
        "aws_access_key_id": WORDS,
        "aws_secret_access_key": WORDS,
        "aws_session_token": st.none() | WORDS,
    }
)
RESULTS = st.fixed_dictionaries({"ShardId": st.text(), "SequenceNumber": st.text()}) | (
    st.fixed_dictionaries({"ErrorCode": st.text(), "ErrorMessage": st.text()})
)


@settings(max_examples=50)
@given(
    options=OPTIONS,
    path=st.sampled_from(["", "/", "/behind/a%20gateway"]),
    stream=st.sampled_from(["clicks", ARN]),
    entries=st.lists(st.tuples(st.binary(), st.text(min_size=1), RESULTS), min_size=1),
    first_at=st.datetimes(datetime(2020, 1, 1), datetime(2100, 1, 1)),
    later_by=st.timedeltas(timedelta(0), timedelta(hours=30)),
)
def test_a_request_and_its_results_are_the_same_as_botocores(
    botocore_calls, shared_session, options, path, stream, entries, first_at, later_by
):
    bodies, keys, results = zip(*entries, strict=True)
    records = [{"Data": data, "PartitionKey": key} for data, key, _ in entries]
    second_at = first_at + later_by

    def swap_in_our_body(params, **_):
        # JSON has many spellings of one value, and the signature covers the bytes.
        our_body = server.requests[-1]["body"]
        assert json.loads(params["body"]) == json.loads(our_body)
        params["body"] = our_body

    async def send_both():
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(server)
            url = server.options["endpoint_url"] + path
            ours = await stack.enter_async_context(
                client_of(server, shared_session, endpoint_url=url, **options)
            )
            config = AioConfig(retries={"total_max_attempts": 1, "mode": "standard"})
            theirs = await stack.enter_async_context(
                shared_session.create_client("kinesis", endpoint_url=url, config=config, **options)
            )
            theirs.meta.events.register("before-call", swap_in_our_body)

            with clocks_at(first_at):
                await put(ours, stream)
            server.reply = (200, json.dumps({"Records": results}))
            with clocks_at(second_at):
                botocore_calls.clear()
                our_results = await ours.put_records(stream, bodies, keys)
                assert len(botocore_calls) == (first_at.date() != second_at.date())
                reply = await theirs.put_records(Records=records, **wire.stream_parameter(stream))
            return our_results, reply["Records"]

    server = FakeKinesis()
    our_results, their_results = asyncio.run(send_both())

    _, our_request, their_request = map(comparable, server.requests)
    assert our_request == their_request
    assert len(set(map(uuid.UUID, header_of_each(server, "amz-sdk-invocation-id")))) == 3
    assert [(r.shard_id, r.error_code, r.error_message) for r in our_results] == [
        (r.get("ShardId"), r.get("ErrorCode"), r.get("ErrorMessage")) for r in their_results
    ]


@pytest.fixture(scope="module")
def shared_session():
    return AioSession()


def comparable(request):
    """Leave out the random id, and the order of the user agent's features, which is a set's."""
    headers = {**request["headers"], "amz-sdk-invocation-id": None}
    headers["User-Agent"] = sorted(
        headers["User-Agent"].replace("m/", "").replace(",", " ").split()
    )
    return request["path"], list(headers.items()), request["body"]


@pytest.mark.anyio
@pytest.mark.parametrize(
    "reply",
    [
        (400, '{"__type": "a.b#ResourceNotFoundException", "message": "No such stream"}'),
        (400, '{"__type": "ValidationException", "message": "Value \'s3cret\' failed"}'),
        (403, '{"__type": "InvalidSignatureException", "Message": "No match.\\n\\ns3cret"}'),
        (301, ""),
        (413, "<html>"),
        (503, "<html>"),
        (200, "{}"),
    ],
)
async def test_an_error_is_the_same_on_both_paths(fake_kinesis, botocore_calls, reply):
    fake_kinesis.reply, errors = reply, []
    async with client_of(fake_kinesis) as client:
        for _ in range(2):
            with pytest.raises(BatchSenderError) as raised:
                await put(client)
            errors.append((raised.type, str(raised.value), vars(raised.value)))
    assert len(botocore_calls) == 1
    assert errors[0] == errors[1]
    assert "s3cret" not in str(errors)


@pytest.mark.anyio
async def test_refreshed_credentials_sign_the_very_next_request(fake_kinesis, botocore_calls):
    async def refresh():
        number = next(numbers)
        expiry = now + timedelta(hours=1)
        return {
            "access_key": f"KEY{number}",
            "secret_key": f"secret{number}",
            "token": f"token{number}",
            "expiry_time": expiry.isoformat(),
        }

    numbers, now, session = iter(range(9)), datetime.now(UTC), AioSession()
    session._credentials = AioRefreshableCredentials(
        "expired", "expired", "expired", now, refresh, "test", time_fetcher=lambda: now
    )
    async with client_of(fake_kinesis, session, **dict.fromkeys(CREDENTIALS)) as client:
        await put(client, times=2)
        now += timedelta(hours=1)
        await put(client, times=2)
    assert header_of_each(fake_kinesis, "X-Amz-Security-Token") == ["token0"] * 2 + ["token1"] * 2
    assert "Credential=KEY1/" in header_of_each(fake_kinesis, "Authorization")[-1]
    assert len(botocore_calls) == 2


@pytest.mark.anyio
async def test_each_stream_keeps_the_endpoint_that_botocore_resolved_for_it(
    fake_kinesis, botocore_calls, tmp_path, monkeypatch
):
    """AWS's rules put an ARN's account in the host name. These put the ARN in the path."""

    def rule(url, *conditions):
        return {"type": "endpoint", "conditions": conditions, "endpoint": {"url": url}}

    rules = {
        "version": "1.0",
        "parameters": {
            "Endpoint": {"type": "String", "builtIn": "SDK::Endpoint"},
            "StreamARN": {"type": "String"},
        },
        "rules": [
            rule("{Endpoint}/{StreamARN}", {"fn": "isSet", "argv": [{"ref": "StreamARN"}]}),
            rule("{Endpoint}"),
        ],
    }
    folder = tmp_path / "kinesis/2013-12-02"
    folder.mkdir(parents=True)
    (folder / "endpoint-rule-set-1.json").write_text(json.dumps(rules))
    monkeypatch.setenv("AWS_DATA_PATH", str(tmp_path))
    async with client_of(fake_kinesis) as client:
        for stream in [ARN, f"{ARN}2", "clicks"] * 2:
            await put(client, stream)
    assert [each["path"] for each in fake_kinesis.requests] == [f"/{ARN}", f"/{ARN}2", "/"] * 2
    assert len(botocore_calls) == 3


@pytest.mark.anyio
async def test_the_users_proxy_carries_every_request(fake_kinesis, botocore_calls):
    async with FakeKinesis() as proxy:
        config = AioConfig(proxies={"http": proxy.options["endpoint_url"]})
        async with client_of(fake_kinesis, config=config) as client:
            await put(client, times=3)
    assert (len(proxy.requests), len(fake_kinesis.requests), len(botocore_calls)) == (3, 0, 1)


@pytest.mark.anyio
async def test_tls_trusts_the_users_authority_and_no_other(tmp_path, botocore_calls):
    async with FakeKinesis(ca_file=tmp_path / "ca.pem") as server:
        async with client_of(server, verify=str(tmp_path / "ca.pem")) as client:
            await put(client, times=3)
        assert len(botocore_calls) == 1
        async with client_of(server) as client:
            for _ in range(2):
                with pytest.raises(BatchSenderError, match="SSL validation failed"):
                    await put(client)
    assert len(server.requests) == 3


@pytest.mark.anyio
async def test_a_hook_on_any_event_of_a_call_sees_every_request(fake_kinesis):
    async def events_seen_by_a_hook_on(event):
        seen, session = [], AioSession()
        session.register(event, lambda event_name, **_: seen.append(event_name))
        async with client_of(fake_kinesis, session) as client:
            await put(client)
            seen.clear()
            await put(client, times=2)
        return seen

    events = set(await events_seen_by_a_hook_on("*"))
    assert "before-send.kinesis.PutRecords" in events
    for event in events:
        assert await events_seen_by_a_hook_on(event.partition(".")[0]) == [event] * 2


@pytest.mark.anyio
@pytest.mark.parametrize("style", ["wrapt", "functools"])
async def test_an_instrumentation_sees_every_request(fake_kinesis, monkeypatch, style):
    def trace(call, _, arguments, options):
        traced.append(arguments)
        return call(*arguments, **options)

    traced, plain = [], AioBaseClient._make_api_call
    wrappers = {
        "wrapt": wrapt.FunctionWrapper(plain, trace),
        "functools": functools.wraps(plain)(lambda *arguments: trace(plain, None, arguments, {})),
    }
    async with client_of(fake_kinesis) as client:
        await put(client)
        monkeypatch.setattr(AioBaseClient, "_make_api_call", wrappers[style])
        await put(client, times=2)
    assert len(traced) == 2


@pytest.mark.anyio
@pytest.mark.parametrize("how", ["config", "hook"])
async def test_a_client_that_is_told_not_to_sign_never_does(fake_kinesis, how):
    session = AioSession()
    if how == "hook":
        session.register("choose-signer.kinesis", disable_signing)
    config = AioConfig(signature_version=UNSIGNED) if how == "config" else None
    async with client_of(fake_kinesis, session, config=config) as client:
        await put(client, times=2)
    assert header_of_each(fake_kinesis, "Authorization") == [None, None]


@pytest.mark.anyio
async def test_on_lambda_a_request_has_the_trace_id_of_its_invocation(fake_kinesis, monkeypatch):
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_NAME", "function")
    async with client_of(fake_kinesis) as client:
        for trace_id in ("first", "second"):
            monkeypatch.setenv("_X_AMZN_TRACE_ID", trace_id)
            await put(client)
    assert header_of_each(fake_kinesis, "X-Amzn-Trace-Id") == ["first", "second"]
