"""Ending and renewing leases. A receipt is a token, a `seq`, and the id as it is stored."""

from collections import defaultdict

from sqlalchemy import Connection

from ...envelope import Envelope
from .rows import as_bytes, as_stamp
from .statements import Statements
from .tables import READY


def _by_token(envelopes: list[Envelope]) -> dict[int, dict[int, Envelope]]:
    groups: dict[int, dict[int, Envelope]] = defaultdict(dict)
    for each in envelopes:
        token, seq, _ = each.receipt
        groups[token][seq] = each
    return groups


def extend(
    sql: Statements, connection: Connection, envelopes: list[Envelope], seconds: float
) -> list[Envelope]:
    """Return those whose lease is lost."""
    lost: list[Envelope] = []
    for token, group in _by_token(envelopes).items():
        held = {"token": token, "rows": list(group)}
        if connection.execute(sql.extend, {**held, "seconds": seconds}).rowcount < len(group):
            kept = set(connection.scalars(sql.still_held, held))
            lost += [each for seq, each in group.items() if seq not in kept]
    return lost


def acknowledge(
    sql: Statements, connection: Connection, channel: str, envelopes: list[Envelope]
) -> None:
    for token, group in _by_token(envelopes).items():
        deleted = connection.execute(sql.delete, {"token": token, "rows": list(group)})
        if deleted.rowcount < len(group):
            late = [
                {"name": channel, "row": seq, "its_id": each.receipt[2], "its_body": each.body}
                for seq, each in group.items()
            ]
            connection.execute(sql.delete_late, late)


def move(
    sql: Statements, connection: Connection, envelopes: list[Envelope], state: int, due: float
) -> None:
    """One statement for each group that has the same lease and gets the same values."""
    groups = defaultdict(list)
    for each in envelopes:
        token, seq, _ = each.receipt
        groups[token, each.attempts, each.last_error].append(seq)
    place: dict[str, object] = {"state": state, "due": due, "lease": None}
    if state == READY:
        place.update(due=0, lease=as_stamp(due))
    for (token, attempts, error), rows in groups.items():
        history = {"attempts": attempts, "last_error": as_bytes(error)}
        connection.execute(sql.move, {**place, **history, "token": token, "rows": rows})
