import base64
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import anyio
import pytest
from azure.core.credentials import AzureNamedKeyCredential
from azure.core.exceptions import ResourceExistsError
from azure.storage.queue import generate_account_sas

from batchsender import ConfigurationError, InvalidMessage, MessageTooLarge
from batchsender.queues import QueueError, Unsupported, open_queue
from batchsender.queues.drivers.azure import VARIABLE, AzureDriver, driver

from ..support.azure import ACCOUNT, KEY, Azurite
from ..support.faulty_http import answering, response
from ..support.proxy import Proxy
from .cloud import CLOUD_LACKS, CloudContract


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    with Azurite(tmp_path_factory.mktemp("azurite")) as server:
        yield server


@pytest.fixture(autouse=True)
def no_real_account(monkeypatch):
    for name in (VARIABLE, "AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_KEY"):
        monkeypatch.delenv(name, raising=False)


class Account:
    def __init__(self, client):
        self._client = client
        self.delete = client.delete_queue

    def send(self, name, text):
        with suppress(ResourceExistsError):
            self._client.create_queue(name)
        self._client.get_queue_client(name).send_message(text)

    def hide_one(self, name):
        queue = self._client.get_queue_client(name)
        message = queue.receive_message()
        return lambda: queue.update_message(message, visibility_timeout=0)

    def messages(self, name):
        return self._client.get_queue_client(name).peek_messages(32)

    def texts(self, name):
        return [message.content for message in self.messages(name)]

    def names(self):
        return [queue.name for queue in self._client.list_queues()]


class TestAzure(CloudContract):
    driver = AzureDriver
    lacks = CLOUD_LACKS | {"in_progress", "pending alone"}

    @pytest.fixture
    def port(self, azurite):
        return azurite.port

    @pytest.fixture
    def connect_to(self, azurite, prefix):
        return lambda port: open_queue(
            azurite.url.replace(f":{azurite.port}/", f":{port}/"), prefix=prefix
        )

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

    @pytest.mark.parametrize("name", ["", ACCOUNT])
    async def test_the_account_and_key_variables_are_read_and_read_again(
        self, queue, azurite, prefix, monkeypatch, name
    ):
        monkeypatch.setattr(driver, "RENEWAL_SECONDS", 0)
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", ACCOUNT)
        monkeypatch.setenv("AZURE_STORAGE_KEY", "aHVudGVyMg==")
        url = f"azure://{name}?endpoint_url={azurite.endpoint}"
        async with open_queue(url, prefix=prefix) as other:
            with pytest.raises(QueueError, match="Authorization"):
                await other.length("events")
            monkeypatch.setenv("AZURE_STORAGE_KEY", KEY)
            with pytest.raises(QueueError, match="Authorization"):
                await other.length("events")
            await other.publish(["a"], "events")
        self.assert_same(await self.take(queue, 1), ["a"])

    async def test_a_renewal_after_a_silent_one_uses_a_new_connection(self, port, connect_to):
        async with Proxy(port) as proxy, connect_to(proxy.port) as far:
            await far.publish(range(30), "events")  # This fills the pool with connections.
            leased = await self.take(far, 1)
            proxy.stall()
            with pytest.raises(QueueError, match="no answer"):
                await far.extend("events", leased, timeout=0.1)
            assert await far.extend("events", leased, timeout=5) == []
            await far.acknowledge("events", leased, timeout=5)
            await self.has_length(far, 29, 0, 0)

    async def test_a_renewal_that_arrives_late_leaves_a_receipt_that_works(self, port, connect_to):
        async with Proxy(port) as proxy, connect_to(proxy.port) as far:
            await far.publish(["a"], "events")
            leased = await self.take(far, 1)
            proxy.stall()
            with pytest.raises(QueueError, match="no answer"):
                await far.extend("events", leased, timeout=0.1)
            proxy.resume()
            with anyio.fail_after(5):
                await anyio.sleep(0.1)  # Azurite gets the renewal, and voids the first receipt.
                while (await far.length("events")).pending:
                    await far.acknowledge("events", leased)

    async def test_a_pending_message_that_is_hidden_is_not_said_to_be_missing(self, queue):
        [later] = await queue.publish(["a"], "events", delay=600)
        with pytest.raises(Unsupported, match="delayed"):
            await queue.find("events", "pending", later)

    async def test_a_listing_is_read_to_its_last_page(self, connect_to):
        pages = [
            b"<EnumerationResults><Queues><Queue><Name>batchsender-failed-%b</Name></Queue></Queues>"
            b"<NextMarker>%b</NextMarker></EnumerationResults>" % each
            for each in [(b"one", b"more"), (b"two", b"")]
        ]
        xml = b"Content-Type: application/xml\r\n"
        async with (
            answering(lambda _: response(200, pages.pop(0), xml)) as port,
            connect_to(port).with_prefix("") as queue,
        ):
            assert await queue.channels() == ["one", "two"]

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


@pytest.mark.parametrize(("variable", "in_url"), [("another", "testing"), ("not.a/name", "")])
def test_the_key_variable_goes_only_to_its_own_well_named_account(
    monkeypatch, azurite, variable, in_url
):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", variable)
    monkeypatch.setenv("AZURE_STORAGE_KEY", KEY)
    with pytest.raises(ConfigurationError, match="AZURE_STORAGE_ACCOUNT"):
        open_queue(f"azure://{in_url}?endpoint_url={azurite.endpoint}")
