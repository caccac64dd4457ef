"""Each kind of target turns a message that matched into one that a handler can send."""

import inspect
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeGuard

from ..._core.binding import HandlerBinding
from ..._core.codec import JsonCodec, decode
from ..._core.errors import ConfigurationError, EncodeError, InvalidMessage
from ..._core.handler import MessageHandler
from ..._core.message import Message
from ..._core.settings import check_name
from ...handlers.urls import handler_at
from ...queues import Queue, open_queue
from .pattern import Parts, Pattern, Template
from .route import MessageRoute

if TYPE_CHECKING:
    from ...handlers.http.endpoint import Endpoint

HOPS = "batchsender-hops"
MOST_HOPS = 10


class Parcel(NamedTuple):
    """Those with the same handler and address can share a batch."""

    handler: MessageHandler
    address: str  # the channel that the handler is told
    message: Message


class Target(Protocol):
    def pack(self, message: Message, parts: Parts) -> Parcel:
        """`message` is a copy. Raises InvalidMessage for one that can never go."""
        ...


class ToHandler:
    """A queue, Kinesis, or any other handler."""

    def __init__(self, handler: MessageHandler, route: MessageRoute, pattern: Pattern) -> None:
        self._limits = HandlerBinding(handler)
        self.handler = handler
        self._channel = None
        if route.channel is not None:
            self._channel = Template(route.channel, "the channel", pattern)
            if isinstance(handler, Queue):
                handler._name_of("x".join(self._channel.pieces))
        # Whatever keeps headers may lead back here: a queue, or an exchange of RabbitMQ.
        self._counts_hops = isinstance(handler, Queue) or _takes_headers(self._limits)

    def pack(self, message: Message, parts: Parts) -> Parcel:
        if self._channel is not None:
            message.channel = self._channel.fill(parts)
        headers = dict(message.headers or ())
        hops = headers.pop(HOPS, None)
        if self._counts_hops:
            headers[HOPS] = next_hop(hops)
        message.headers = headers or None
        if message.format is not None and type(self.handler.codec) is not JsonCodec:
            try:
                message.payload, message.format = decode(message.payload, message.format), None
            except (ValueError, RecursionError):
                raise InvalidMessage("its payload is not what its content type says") from None
        try:
            message = self._limits.adopt(message)
        except EncodeError as error:
            remedy = "; or set the route's drop_headers" if headers else ""
            raise EncodeError(f"{error}{remedy}") from None
        return Parcel(self.handler, self._address_of(message, parts), message)

    def _address_of(self, message: Message, parts: Parts) -> str:
        return message.channel


class ToHttp(ToHandler):
    def __init__(self, url: str, route: MessageRoute, pattern: Pattern) -> None:
        from ...handlers.http import HttpHandler

        for name in route.options:
            check_name(name, list(inspect.signature(HttpHandler).parameters)[1:])
        self._url = Template(url, "the URL", pattern)
        self._endpoint = self._endpoint_for(route)
        super().__init__(self._endpoint, route, pattern)
        self._counts_hops = False

    def _endpoint_for(self, route: MessageRoute) -> "Endpoint":
        from ...handlers.http.endpoint import Endpoint

        return Endpoint(self._url.pieces, **route.options)

    def _address_of(self, message: Message, parts: Parts) -> str:
        return self._endpoint.url_for(self._url.values(parts))


class ToChosenStream(ToHandler):
    """The target of a URL that names no stream, such as `kinesis://`. The channel names one."""

    def _address_of(self, message: Message, parts: Parts) -> str:
        if message.channel.startswith("arn:"):
            raise InvalidMessage("it may choose a stream's name, but no ARN, which names a host")
        return message.channel


def is_http(to: object) -> TypeGuard[str]:
    return isinstance(to, str) and to.partition("://")[0].lower() in ("http", "https")


def target_at(url: str, route: MessageRoute, pattern: Pattern) -> ToHandler:
    if is_http(url):
        return ToHttp(url, route, pattern)
    if any(f"{{{name}{star}}}" in url for name in pattern.names for star in ("", "*")):
        raise ConfigurationError(
            "parts can stand only in the path or query of an HTTP URL; "
            "to choose a queue's channel or a stream, use them in channel"
        )
    if handler := handler_at(url, route.options):
        names_a_stream = url.partition("://")[2].removesuffix("/")
        return (ToHandler if names_a_stream else ToChosenStream)(handler, route, pattern)
    return ToHandler(open_queue(url, **route.options), route, pattern)


def next_hop(hops: Any) -> int:
    hops = hops if type(hops) is int and hops > 0 else 0
    if hops >= MOST_HOPS:
        raise InvalidMessage(f"it has been relayed {hops} times; look for routes that form a loop")
    return int(hops) + 1


def _takes_headers(limits: HandlerBinding) -> bool:
    try:
        limits.wrap({}, "probe", None, {HOPS: 1})
    except EncodeError:
        return False
    except Exception:  # its check dislikes something else about a made-up message
        pass
    return True
