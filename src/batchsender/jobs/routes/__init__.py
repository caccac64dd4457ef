"""Routes: hand each message to a job, a queue or a service, by its channel or its destination."""

from .reply import RoutedMessage, RouteReply
from .route import MessageRoute
from .router import Router

__all__ = ["MessageRoute", "RouteReply", "RoutedMessage", "Router"]
