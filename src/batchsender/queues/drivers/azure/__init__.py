"""`azure://`: each channel is a queue of an Azure storage account."""

from .account import VARIABLE
from .driver import AzureDriver

__all__ = ["VARIABLE", "AzureDriver"]
