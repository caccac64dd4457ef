"""The aiobotocore client that the Kinesis handler and the SQS driver build on."""

from .client import AwsClient
from .errors import AwsError, MissingRegion, UnreadableReply

__all__ = ["AwsClient", "AwsError", "MissingRegion", "UnreadableReply"]
