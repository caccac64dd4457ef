"""Keeps and ends leases. A stored message cannot change, so to move one is to publish a copy, and
then to acknowledge the original.
"""

from collections import defaultdict

from ...._core.errors import DestinationError
from ...connection import CALL_SECONDS
from ...driver import Refusal
from ...envelope import Envelope
from .layout import AGAIN
from .reader import Reader
from .writer import AmqpWriter


def held(envelopes: list[Envelope]) -> list[Envelope]:
    return [each for each in envelopes if each.receipt.is_held]


def hold(envelopes: list[Envelope], seconds: float = CALL_SECONDS) -> list[Envelope]:
    """Keep them for at least that long, and return those whose lease had not ended."""
    for reader, tags in _tags_by_reader(envelopes).items():
        reader.hold(tags, seconds)
    return held(envelopes)


async def acknowledge(envelopes: list[Envelope]) -> None:
    for reader, tags in _tags_by_reader(envelopes).items():
        await reader.acknowledge(tags)


async def leave(envelopes: list[Envelope], refusals: list[Refusal]) -> None:
    """Acknowledge those whose copy is stored."""
    refused = {refusal.envelope for refusal in refusals}
    await acknowledge([each for each in envelopes if each not in refused])
    if refusals:
        raise DestinationError(refusals[0].reason)


async def move(writer: AmqpWriter, envelopes: list[Envelope], channel: str, role: str) -> None:
    envelopes = hold(envelopes)
    await leave(envelopes, await writer.store(channel, role, envelopes))


async def make_pending(writer: AmqpWriter, envelopes: list[Envelope], channel: str) -> None:
    envelopes = hold(envelopes)
    # The queue may have a length limit, and have filled up since they left it.
    refused = [refusal.envelope for refusal in await writer.store_pending(channel, envelopes)]
    await leave(envelopes, await writer.store(channel, AGAIN, refused))


def _tags_by_reader(envelopes: list[Envelope]) -> dict[Reader, list[int]]:
    tags = defaultdict(list)
    for each in held(envelopes):
        tags[each.receipt.reader].append(each.receipt.tag)
    return tags
