"""Finds the messages that the broker has returned as unroutable.

A return has no delivery tag, and users' ids may repeat. So the id names the candidates, and the
whole content chooses among them.
"""

from collections import Counter, defaultdict

from ... import Message
from .content import short_string, split_properties
from .wire import HEADER_BYTES, Batch, Return


def find_returned(batch: Batch, returns: list[Return]) -> set[Message]:
    returns_by_id = defaultdict(list)
    for each in returns:
        if each.frames:  # Without them the channel has closed, and the message is unconfirmed.
            returns_by_id[_id_in(each.frames[0][HEADER_BYTES:])].append(each)
    if not returns_by_id:
        return set()
    candidates = defaultdict(list)
    for message in batch.messages:
        properties = batch.properties.get(message)
        candidates[_id_in(properties) if properties else short_string(message.id)].append(message)
    returned = set()
    for message_id, with_this_id in returns_by_id.items():
        returned.update(_choose(batch, candidates[message_id], with_this_id))
    return returned


def _id_in(properties: bytes) -> bytes | None:
    return split_properties(properties).get("message_id")


def _choose(batch: Batch, candidates: list[Message], returns: list[Return]) -> list[Message]:
    if len(candidates) == len(returns):
        return candidates
    unmatched = Counter(
        (each.routing_key, each.frames[0][HEADER_BYTES:], b"".join(each.frames[1:]))
        for each in returns
    )
    chosen = []
    for message in candidates:
        content = (batch.key_of(message), batch.properties_of(message), bytes(message.payload))
        if unmatched[content]:
            unmatched[content] -= 1
            chosen.append(message)
    if len(chosen) == len(returns):
        return chosen
    # The broker has changed the properties, as by adding a timestamp. A duplicate is better than
    # a loss, so each message that it may have meant counts as returned.
    seen = {(routing_key, body) for routing_key, _, body in unmatched}
    return [each for each in candidates if (batch.key_of(each), bytes(each.payload)) in seen]
