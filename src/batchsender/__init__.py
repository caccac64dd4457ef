"""Ship events in batches to Kinesis, Kafka, RabbitMQ, HTTP or your own function."""

from ._core.blocking.sender import BlockingSender
from ._core.codec import Codec, GzipCodec, JsonCodec, ZstdCodec
from ._core.engine.throttle import RateLimiter
from ._core.errors import (
    BatchRefused,
    BatchSenderError,
    BatchTooLarge,
    BufferFull,
    ConfigurationError,
    DeliveryFailed,
    DeliveryStalled,
    DestinationError,
    DiskFull,
    EncodeError,
    InvalidMessage,
    MessageTooLarge,
    NoHandler,
    SenderClosed,
    SpoolError,
    UndeliveredError,
    WouldDeadlock,
)
from ._core.failover import Failover
from ._core.handler import MessageHandler
from ._core.health import ChannelHealth, Health
from ._core.message import Format, Message
from ._core.protocol import MessageSender
from ._core.runtime.adapters import (
    ChannelSpecificMessageHandler,
    CustomMessageHandler,
    GlobalMessageHandler,
)
from ._core.runtime.wrapper import HandlerWrapper
from ._core.sender import QueueMessageSender
from ._core.settings import RetryPolicy, SenderSettings
from ._core.stats import ChannelStats, Stats
from ._core.typed_channel import BlockingTypedChannel, TypedChannel

__version__ = "0.3.0"

__all__ = [
    "BatchRefused",
    "BatchSenderError",
    "BatchTooLarge",
    "BlockingSender",
    "BlockingTypedChannel",
    "BufferFull",
    "ChannelHealth",
    "ChannelSpecificMessageHandler",
    "ChannelStats",
    "Codec",
    "ConfigurationError",
    "CustomMessageHandler",
    "DeliveryFailed",
    "DeliveryStalled",
    "DestinationError",
    "DiskFull",
    "EncodeError",
    "Failover",
    "Format",
    "GlobalMessageHandler",
    "GzipCodec",
    "HandlerWrapper",
    "Health",
    "InvalidMessage",
    "JsonCodec",
    "Message",
    "MessageHandler",
    "MessageSender",
    "MessageTooLarge",
    "NoHandler",
    "QueueMessageSender",
    "RateLimiter",
    "RetryPolicy",
    "SenderClosed",
    "SenderSettings",
    "SpoolError",
    "Stats",
    "TypedChannel",
    "UndeliveredError",
    "WouldDeadlock",
    "ZstdCodec",
]
