import json

from .support import numbers


def test_a_url_names_the_servers_and_the_topic_and_lines_keep_their_order(cli, kafka):
    topic = kafka.create_topic(4)
    result = cli("send", "-", "--url", f"kafka://{kafka.servers}/{topic}", stdin=numbers(1200))
    assert result.code == 0
    assert kafka.values(topic) == numbers(1200).split()


def test_the_channel_names_the_topic_and_a_field_the_key(cli, kafka):
    topic, url = kafka.create_topic(), f"kafka://{kafka.servers}"
    cli("send", "-", "--url", url, "--channel", topic, "--key", "user", stdin=b'{"user": "ann"}')
    [record] = kafka.records(topic)
    assert (record.key(), json.loads(record.value())) == (b"ann", {"user": "ann"})
