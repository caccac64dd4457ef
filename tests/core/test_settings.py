import configparser
import dataclasses

import pytest

from batchsender import ConfigurationError, QueueMessageSender, RetryPolicy, SenderSettings

EXPECTED = SenderSettings(
    max_concurrency=4,
    linger=0.5,
    when_full="drop_oldest",
    statistics_enabled=False,
    retry=RetryPolicy(max_attempts=3, stuck_after=None),
)


def test_the_defaults():
    assert dataclasses.asdict(SenderSettings()) == {
        "max_concurrency": 8,
        "requests_per_worker": 500,
        "linger": 0,
        "min_batch_interval": 0.01,
        "max_pending": 100_000,
        "max_pending_bytes": 64 * 2**20,
        "max_total_pending": 1_000_000,
        "max_total_bytes": 256 * 2**20,
        "max_spool_bytes": 2**30,
        "max_channels": 10_000,
        "when_full": "raise",
        "retry": {
            "max_attempts": None,
            "max_age": None,
            "stuck_after": 300,
            "initial_delay": 0.1,
            "max_delay": 5,
        },
        "handler_timeout": 30,
        "shutdown_timeout": 10,
        "statistics_enabled": True,
    }


def test_from_a_nested_mapping():
    assert SenderSettings.from_mapping(dataclasses.asdict(EXPECTED)) == EXPECTED


def test_from_an_ini_section():
    parser = configparser.ConfigParser()
    parser.read_string(
        "[sender]\nmax_concurrency = 4\nlinger = 0.5\nwhen_full = drop_oldest\n"
        "statistics_enabled = no\nretry_max_attempts = 3\nretry_stuck_after = None"
    )
    assert SenderSettings.from_mapping(parser["sender"]) == EXPECTED


def test_from_the_environment(monkeypatch):
    for name, text in {
        "MAX_CONCURRENCY": "4\r",
        "LINGER": "0.5",
        "WHEN_FULL": "DROP_OLDEST",
        "STATISTICS_ENABLED": "False",
        "RETRY_MAX_ATTEMPTS": "3",
        "RETRY_STUCK_AFTER": "none",
    }.items():
        monkeypatch.setenv(f"BATCHSENDER_{name}", text)
    assert SenderSettings.from_env() == EXPECTED


def test_an_empty_variable_leaves_the_default(monkeypatch):
    monkeypatch.setenv("BATCHSENDER_LINGER", "")
    monkeypatch.setenv("BATCHSENDER_RETRY_STUCK_AFTER", "")
    assert SenderSettings.from_env() == SenderSettings()


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"max_concurency": 4}, "max_concurency is not a setting; did you mean max_concurrency"),
        ({"retry": {"tries": 4}}, "retry.tries is not a setting"),
        ({"retry": 4}, "retry must be a mapping"),
        ({"max_pending": "many"}, "max_pending='many'"),
        ({"max_pending": 1.5}, "max_pending=1.5"),
        ({"retry": {"max_attempts": 0}}, "retry.max_attempts=0"),
        ({"when_full": "block"}, "when_full='block'.*drop_newest"),
    ],
)
def test_a_wrong_key_or_value_is_named(section, message):
    with pytest.raises(ConfigurationError, match=message):
        SenderSettings.from_mapping(section)


@pytest.mark.parametrize(("name", "text"), [("LINGR", "1"), ("LINGER", "1s")])
def test_a_wrong_variable_is_named(monkeypatch, name, text):
    monkeypatch.setenv(f"BATCHSENDER_{name}", text)
    with pytest.raises(ConfigurationError, match=f"^BATCHSENDER_{name}"):
        SenderSettings.from_env()


@pytest.mark.parametrize(
    "options",
    [
        {"max_concurrency": 0},
        {"max_concurrency": True},
        {"max_concurrency": "4"},
        {"linger": -1},
        {"linger": float("nan")},
        {"handler_timeout": 0},
        {"retry": {"max_attempts": 3}},
    ],
    ids=str,
)
def test_settings_in_code_are_validated_too(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        SenderSettings(**options)


def test_the_sender_refuses_a_bare_mapping():
    with pytest.raises(ConfigurationError, match="from_mapping"):
        QueueMessageSender({"linger": 1})
