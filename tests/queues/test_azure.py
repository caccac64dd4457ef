import base64
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest
from azure.core.credentials import AzureNamedKeyCredential
from azure.core.exceptions import ResourceExistsError
from azure.storage.queue import generate_account_sas

from batchsender import ConfigurationError, InvalidMessage, MessageTooLarge
from batchsender.queues import QueueError, Unsupported, open_queue
from batchsender.queues.drivers.azure import VARIABLE, AzureDriver

from ..support.azure import ACCOUNT, KEY, Azurite
from .cloud import CloudContract


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    with Azurite(tmp_path_factory.mktemp("azurite")) as server:
        yield server


@pytest.fixture(autouse=True)
def no_real_account(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)


class Account:
    def __init__(self, client):
        self._client = client
        self.delete = client.delete_queue

    def send(self, name, text):
        with suppress(ResourceExistsError):
            self._client.create_queue(name)
        self._client.get_queue_client(name).send_message(text)

    def messages(self, name):
        return self._client.get_queue_client(name).peek_messages(32)

    def texts(self, name):
        return [message.content for message in self.messages(name)]

    def names(self):
        return [queue.name for queue in self._client.list_queues()]


class TestAzure(CloudContract):
    driver = AzureDriver
    lacks = frozenset({"peek in_progress", "priority", "order", "in_progress", "pending alone"})

    @pytest.fixture
    def url(self, azurite):
        return azurite.url

    @pytest.fixture
    def account(self, azurite):
        return Account(azurite.client)

    @pytest.fixture
    def restart_server(self, azurite):
        return azurite.restart

    async def test_each_way_to_name_the_account_reaches_it(
        self, queue, azurite, prefix, monkeypatch
    ):
        endpoint, expiry = azurite.endpoint, datetime.now(UTC) + timedelta(hours=1)
        token = generate_account_sas(ACCOUNT, KEY, "sco", "rwdlacup", expiry)
        plain = f"azure://{ACCOUNT}?endpoint_url={endpoint}"
        sas = f"SharedAccessSignature={token}"
        monkeypatch.setenv(VARIABLE, azurite.connection_string)
        ways = [
            ("azure://", {}),
            ("azure://", {"connection_string": f"QueueEndpoint={endpoint};{sas}"}),
            (f"azure://:{quote(KEY, safe='')}@{ACCOUNT}?endpoint_url={endpoint}", {}),
            (f"{plain}&{token}", {}),
            (plain, {"credential": AzureNamedKeyCredential(ACCOUNT, KEY)}),
        ]
        for number, (url, options) in enumerate(ways):
            async with open_queue(url, prefix=prefix, **options) as other:
                await other.publish([number], "events")
        self.assert_same(await self.take(queue, len(ways)), list(range(len(ways))))

    async def test_a_wrong_key_is_reported_and_not_quoted(self, url):
        key = "aHVudGVyMg=="
        async with open_queue(url.replace(KEY, key)) as queue:
            with pytest.raises(QueueError, match="Authorization") as caught:
                await queue.publish(["a"], "events")
        assert key not in str(caught.value)

    async def test_no_message_of_ours_expires(self, queue, account, prefix):
        account.send(f"{prefix}events", "bare, with Azure's 7 days")
        await queue.set_aside("events", await self.take(queue, 1))
        await queue.publish(["a"], "events")
        for name in (f"{prefix}events", f"batchsender-failed-{prefix}events"):
            assert [each.expires_on.year for each in account.messages(name)] == [9999]

    async def test_a_bare_body_in_base64_is_not_decoded(self, queue, account, prefix):
        texts = [base64.b64encode(b'{"a": 1}').decode(), "", " <a>&amp; "]
        for text in texts:
            account.send(f"{prefix}events", text)
        self.assert_same(await self.take(queue, 3), texts)

    async def test_peeking_ends_at_32(self, queue):
        await queue.publish(range(31), "events")
        assert len(await queue.peek("events", stop=100)) == 31
        await queue.publish(range(2), "events")
        assert len(await queue.peek("events", start=30, stop=32)) == 2
        with pytest.raises(Unsupported, match="first 32"):
            await queue.peek("events", stop=33)

    async def test_a_size_is_measured_as_xml(self, queue):
        with pytest.raises(MessageTooLarge, match="escaped"):
            await queue.publish(["&" * 20_000], "events")

    async def test_names_keep_to_azures_rules(self, queue, prefix):
        await queue.publish(["a"], "x" * (44 - len(prefix)))
        for channel in ("x" * (45 - len(prefix)), "a--b", "a-", "a_b", "Orders"):
            with pytest.raises(InvalidMessage, match="3 to 44 lower-case"):
                await queue.publish(["a"], channel)


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("azure://", {}),
        ("azure://", {"connection_string": "hunter2"}),
        ("azure://testing?endpoint_url=http://127.0.0.1:1", {}),
        ("azure://:hunter2@testing?endpoint_url=http://127.0.0.1:1", {}),
        ("azure://testing:hunter2@?endpoint_url=http://127.0.0.1:1", {}),
        ("azure://testing?endpoint_url=http://127.0.0.1:1&key=hunter2", {}),
        ("azure://:hunter2@testing?endpoint_url=http://127.0.0.1:1", {"connection_string": "a"}),
    ],
)
def test_a_bad_account_is_refused_and_not_quoted(url, options):
    with pytest.raises(ConfigurationError) as caught:
        open_queue(url, **options)
    assert "hunter2" not in str(caught.value)
