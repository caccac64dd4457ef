"""The URLs that name a built-in handler, for `batchsender send` and for routes.

HTTP is not here, since a route fills in its URL for each message. A handler's module is imported
only when its URL is used, because it needs an extra.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .. import MessageHandler


class Scheme(NamedTuple):
    """One kind of URL."""

    #: Makes the handler from what follows "://", and the user's options.
    make: Callable[[str, Mapping[str, Any]], MessageHandler]
    #: Whether messages without a key are read in the order in which they were sent.
    keeps_order: bool


def _kinesis(stream: str, options: Mapping[str, Any]) -> MessageHandler:
    from .kinesis import KinesisHandler

    return KinesisHandler(stream or None, **options)


def _firehose(stream: str, options: Mapping[str, Any]) -> MessageHandler:
    from .firehose import FirehoseHandler

    return FirehoseHandler(stream or None, **options)


def _cloudwatch(place: str, options: Mapping[str, Any]) -> MessageHandler:
    from .cloudwatch import CloudWatchLogsHandler

    group, _, stream = place.partition(":")
    return CloudWatchLogsHandler(group, **{**options, "stream": stream or options.get("stream")})


def _sns(topic_arn: str, options: Mapping[str, Any]) -> MessageHandler:
    from .sns import SnsHandler

    return SnsHandler(topic_arn, **options)


def _kafka(servers_and_topic: str, options: Mapping[str, Any]) -> MessageHandler:
    from .kafka import KafkaHandler

    servers, _, topic = servers_and_topic.partition("/")
    return KafkaHandler(servers, topic or None, **options)


SCHEMES = {
    "kafka": Scheme(_kafka, keeps_order=True),
    "kinesis": Scheme(_kinesis, keeps_order=False),
    "firehose": Scheme(_firehose, keeps_order=False),
    "cloudwatch": Scheme(_cloudwatch, keeps_order=True),
    "sns": Scheme(_sns, keeps_order=False),
}


def handler_at(url: str, options: Mapping[str, Any]) -> MessageHandler | None:
    """Return None if the URL's scheme is not in the table."""
    name, _, rest = url.partition("://")
    scheme = SCHEMES.get(name.lower())
    return scheme.make(rest.removesuffix("/"), options) if scheme else None
