"""Helpers for writing a driver. `Driver` itself and its types are in `batchsender.queues`."""

from .driver import MarkChange, Sweep
from .drivers.cloud import FAILED, MARK, CloudDriver, MissingQueue, Outgoing, Received
from .envelope import ROOM_FOR_AN_ERROR, pack, repack, unpack

__all__ = [
    "FAILED",
    "MARK",
    "ROOM_FOR_AN_ERROR",
    "CloudDriver",
    "MarkChange",
    "MissingQueue",
    "Outgoing",
    "Received",
    "Sweep",
    "pack",
    "repack",
    "unpack",
]
