"""Routes: hand each message to a job, a queue or a service, by its channel or its destination."""

from .route import MessageRoute
from .router import Router

__all__ = ["MessageRoute", "Router"]
