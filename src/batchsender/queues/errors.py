from .._core.errors import BatchSenderError, DestinationError


class QueueError(DestinationError):
    """The queue's service cannot be reached, or refused the request. Later it may work."""


class Unsupported(BatchSenderError):
    """The queue's service cannot do this, or cannot do it safely."""
