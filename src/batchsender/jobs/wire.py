"""A job as it is stored: JSON that names a registered function, and never says what to import."""

from typing import Annotated, Any

import msgspec

from .._core.errors import InvalidMessage

VERSION = 1

Seconds = Annotated[float, msgspec.Meta(ge=0)]


class Options(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    channel: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    queue: str | None = None
    delay: Seconds | None = None
    priority: int | None = None
    ttl: Seconds | None = None
    timeout: Annotated[float, msgspec.Meta(gt=0)] | None = None
    tries: Annotated[int, msgspec.Meta(ge=1)] | None = None
    headers: dict[str, Any] | None = None


NO_OPTIONS = Options()


class Step(msgspec.Struct, frozen=True, omit_defaults=True):
    job: str
    args: dict[str, msgspec.Raw] = {}
    takes: str | None = None  # the parameter that gets the result of the step before
    options: Options = NO_OPTIONS


Stage = Step | list[Step]  # a list is a group


class Place(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where in its chain a job stands. It carries all that follows, so a retry resumes there."""

    id: str
    step: int  # from 1
    rest: list[Stage] = []
    on_failure: Step | None = None
    member: tuple[int, int] | None = None  # in a group: its number from 0, and the group's size


class Ticket(msgspec.Struct, omit_defaults=True):
    version: int
    job: str
    args: dict[str, msgspec.Raw]
    transaction_id: str
    tries: Annotated[int, msgspec.Meta(ge=1)] | None = None
    timeout: Annotated[float, msgspec.Meta(gt=0)] | None = None
    chain: Place | None = None
    failure: "Failure | None" = None


class Failure(msgspec.Struct, frozen=True):
    """What a chain's failure job learns."""

    step: int
    job: str
    id: str  # of the message that is set aside
    error: str


class _Marker(msgspec.Struct):
    version: int
    job: Any


_decode = msgspec.json.Decoder(Ticket).decode


def read_ticket(body: bytes) -> Ticket:
    try:
        ticket = _decode(body)
        if (version := ticket.version) == VERSION:
            return ticket
    except (ValueError, RecursionError) as error:
        try:
            version = msgspec.json.decode(body, type=_Marker).version
        except (ValueError, RecursionError):
            version = VERSION
        if version == VERSION:
            raise InvalidMessage(f"it is not a job: {error}") from None
    raise InvalidMessage(f"it is a job of format version {version}; upgrade batchsender, and retry")
