"""Compares what the producer was promised with what independent clients read back."""

import base64
from dataclasses import dataclass, field
from typing import NamedTuple

from aws_kinesis_agg.deaggregator import iter_deaggregate_records


@dataclass
class Record:
    """What the producer said of one channel."""

    offered: int = 0  # it never tried this number, or any above
    accepted: set[int] = field(default_factory=set)
    given_up: int = 0


class Audit(NamedTuple):
    accepted: int
    delivered: int  # of those accepted
    duplicated: int  # further copies
    in_doubt: int  # arrived, though a kill came before the producer could call them accepted
    lost: int
    given_up: int
    corrupt: int
    wrong_id: int  # changed between copies, or shared with another message
    out_of_order: int

    @property
    def failures(self):
        names = ("lost", "given_up", "corrupt", "wrong_id", "out_of_order")
        return {name: count for name in names if (count := getattr(self, name))}


def audit(channel, record, arrivals):
    """`arrivals` are (message id, body), in the destination's order."""
    ids, owners, newest = {}, {}, {}
    duplicated = corrupt = wrong_id = out_of_order = 0
    for message_id, body in arrivals:
        digits = body.partition(b" ")[0]
        number = int(digits) if digits.isdigit() else record.offered
        if number >= record.offered or body != channel.body(number):
            corrupt += 1
            continue
        if number in ids:
            duplicated += 1
        elif channel.ordered:
            key = channel.key(number)
            out_of_order += number < newest.get(key, 0)
            newest[key] = max(number, newest.get(key, 0))
        first_id, owner = ids.setdefault(number, message_id), owners.setdefault(message_id, number)
        if not channel.aggregate:  # an aggregate carries no ids
            wrong_id += (first_id, owner) != (message_id, number)
    return Audit(
        accepted=len(record.accepted),
        delivered=len(record.accepted & ids.keys()),
        duplicated=duplicated,
        in_doubt=len(ids.keys() - record.accepted),
        lost=len(record.accepted - ids.keys()),
        given_up=record.given_up,
        corrupt=corrupt,
        wrong_id=wrong_id,
        out_of_order=out_of_order,
    )


def read_back(channel, broker, kinesalite):
    """With pika, or with botocore and AWS's own unpacker."""
    if channel.queue_type:
        return [(properties.message_id, body) for properties, body in broker.drain(channel.name)]
    unpacked = iter_deaggregate_records(kinesalite.records(channel.name), data_format="Boto3")
    return [(each["kinesis"]["partitionKey"], _data_of(each["kinesis"])) for each in unpacked]


def _data_of(record):
    return base64.b64decode(record["data"]) if record.get("aggregated") else record["data"]
