"""The aiobotocore client that the handlers for AWS and the SQS driver build on."""

from .batching import BatchClient
from .client import AwsClient
from .errors import AwsError, MissingRegion, UnreadableReply
from .handler import AwsHandler
from .transport import Operation

__all__ = [
    "AwsClient",
    "AwsError",
    "AwsHandler",
    "BatchClient",
    "MissingRegion",
    "Operation",
    "UnreadableReply",
]
