"""From the handler's options to librdkafka's configuration."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from confluent_kafka import KafkaException, Producer

from ... import ConfigurationError

#: A record may pass `max_message_bytes` by this much, for its framing and the headers that we add.
ALLOWANCE_BYTES = 16 * 1024
#: librdkafka takes no record over 10**9 bytes.
_HIGHEST_LIMIT = 10**9 - ALLOWANCE_BYTES

_SERVER = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:(?P<port>[0-9]{1,5}))?", re.ASCII)

_DEFAULTS = {
    # The sender has made the batch already. This is time enough to hand all of it over.
    "linger.ms": 2,
    # It is well under `handler_timeout`, so that a call can say which of its messages failed.
    "message.timeout.ms": 5000,
    # Even on a slow link, a request of this size ends within that time.
    "batch.size": 256 * 1024,
    # A missing topic is reported as such, before its messages time out.
    "topic.metadata.propagation.max.ms": 1000,
    "reconnect.backoff.max.ms": 1000,
    "socket.nagle.disable": True,
    "socket.keepalive.enable": True,
    # The sender bounds what is in flight.
    "queue.buffering.max.messages": 0,
    "queue.buffering.max.kbytes": 2**31 - 1,
    # The sender logs each failure, so librdkafka need log only what is critical.
    "logger": logging.getLogger("batchsender.kafka"),
    "log_level": 2,
}

#: The handler's promises rest on these. Each may be given only with a value that is listed.
_FIXED = {
    "enable.idempotence": ("true",),
    "acks": ("all", "-1"),
    "request.required.acks": ("all", "-1"),
    "partitioner": ("murmur2_random",),
}
#: Options that the handler cannot pass on, and what to do about each.
_REFUSED = {
    "bootstrap.servers": "pass the servers as the first argument",
    "metadata.broker.list": "pass the servers as the first argument",
    "message.max.bytes": "use max_message_bytes",
    "transactional.id": "remove it, because the handler makes no transactions",
    "default.topic.config": "pass its entries as options",
    "delivery.report.only.error": "remove it, because the handler needs every report",
    "on_delivery": "use the sender's on_failure, or await sender.send()",
    "error_cb": "read sender.health()",
}
#: The few names that librdkafka or its binding spells with an underscore.
_HAS_AN_UNDERSCORE = re.compile(r"log_level|on_delivery|\w+_cb")


def parse_servers(servers: str | Sequence[str]) -> str:
    """As one comma-separated text. An error does not quote them, as they may hold a password."""
    listed = servers.split(",") if isinstance(servers, str) else servers
    if not (isinstance(listed, Sequence) and listed and all(map(_is_a_server, listed))):
        raise ConfigurationError(
            "bootstrap_servers is not valid; use 'host:9092', or several in a list or joined by "
            "commas, with no scheme or password"
        )
    return ",".join(server.strip() for server in listed)


def _is_a_server(server: object) -> bool:
    found = _SERVER.fullmatch(server.strip()) if isinstance(server, str) else None
    return found is not None and 0 < int(found["port"] or 9092) < 65536


def make_config(servers: str, max_message_bytes: int, options: Mapping[str, Any]) -> dict[str, Any]:
    """Raises ConfigurationError for what the handler or librdkafka would not accept."""
    if type(max_message_bytes) is not int or not 0 < max_message_bytes <= _HIGHEST_LIMIT:
        raise ConfigurationError(
            f"{max_message_bytes=} is not valid; use an int from 1 to {_HIGHEST_LIMIT:,}"
        )
    given = {_property_name(name): value for name, value in options.items() if value is not None}
    _check_promises(given)
    _check_security(given)
    config = {
        **_DEFAULTS,
        **given,
        "enable.idempotence": True,
        "acks": "all",
        # This is the Java client's hash. librdkafka's default puts a key in another partition.
        "partitioner": "murmur2_random",
        "message.max.bytes": max_message_bytes + ALLOWANCE_BYTES,
    }
    _try_out(config)
    return {**config, "bootstrap.servers": servers}


def _property_name(option: str) -> str:
    return option if _HAS_AN_UNDERSCORE.fullmatch(option) else option.replace("_", ".")


def _check_promises(given: Mapping[str, Any]) -> None:
    for spelling, value in given.items():
        name = spelling.removeprefix("topic.")  # librdkafka allows this prefix.
        if name in _REFUSED:
            raise ConfigurationError(f"KafkaHandler does not take {name}; {_REFUSED[name]}")
        if name in _FIXED and str(value).lower() not in _FIXED[name]:
            raise ConfigurationError(
                f"{name}={value!r} could lose or reorder messages; remove it, "
                "because the handler is idempotent, has acks=all, and partitions as Java does"
            )


def _check_security(given: Mapping[str, Any]) -> None:
    """librdkafka would ignore such an option, and connect without TLS or without logging in."""
    protocol = str(given.get("security.protocol", "plaintext")).lower()
    for layer, remedy in (("ssl", "'SSL' or 'SASL_SSL'"), ("sasl", "'SASL_SSL'")):
        for name in given:
            if name.startswith(f"{layer}.") and layer not in protocol:
                raise ConfigurationError(
                    f"{name} has no effect over {protocol}; set security_protocol to {remedy}"
                )


def _try_out(config: Mapping[str, Any]) -> None:
    """Have librdkafka judge the options now. With no servers, this producer reaches no broker."""
    without_callbacks = {name: value for name, value in config.items() if not callable(value)}
    try:
        Producer(without_callbacks)
    except KafkaException as error:
        raise ConfigurationError(
            f"librdkafka refuses the options: {error.args[0].str()}; see its CONFIGURATION.md"
        ) from None
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"confluent-kafka refuses the options: {error}") from None
