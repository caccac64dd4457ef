"""A message as a queue keeps it, and its one-piece form for services that store only a body."""

import time
from typing import Annotated, Any

import msgspec

from .._core.codec import BINARY, TEXT, decode, format_of, unpack_headers
from .._core.message import MAX_ERROR_LENGTH, Format, printable

VERSION = 1
#: The bytes that a packed envelope can grow by, when it gains an error, attempts and two times.
ROOM_FOR_AN_ERROR = 6 * MAX_ERROR_LENGTH + 100

#: The `last_error` of a message whose last lease ended with no word from its worker.
ABANDONED = "its worker died, or let the lease run out"
# Every queue counts such leases in `last_error`, so these words are part of the stored formats.
DIED_TWICE = f"{ABANDONED}, 2 times in a row"
_DIED_3_TIMES = f"{ABANDONED}, 3 times in a row"
_DIED_4_TIMES = f"{ABANDONED}, 4 or more times in a row"
#: A worker writes this when it finds four deaths, and only then can a fifth be counted. So a run of
#: leases that the network loses is not enough to set a message aside.
LAST_CHANCE = f"{_DIED_4_TIMES}; one more time will set it aside"
_DIED_5_TIMES = f"{ABANDONED}, 5 or more times in a row"
#: From a `last_error` to the one that follows another death. Any other becomes `ABANDONED`.
NEXT_ABANDONMENT = {
    ABANDONED: DIED_TWICE,
    DIED_TWICE: _DIED_3_TIMES,
    _DIED_3_TIMES: _DIED_4_TIMES,
    _DIED_4_TIMES: _DIED_4_TIMES,
    LAST_CHANCE: _DIED_5_TIMES,
    _DIED_5_TIMES: _DIED_5_TIMES,
}
_DEATHS: dict[str | None, int] = {
    ABANDONED: 1,
    DIED_TWICE: 2,
    _DIED_3_TIMES: 3,
    _DIED_4_TIMES: 4,
    LAST_CHANCE: 4,
    _DIED_5_TIMES: 5,
}
MOST_DEATHS = 5

# The bounds on numbers that another program may have stored. Every service can hold these.
MOST_ATTEMPTS = 10**9
HIGHEST_PRIORITY = 100
#: Longer than any delay that `publish` allows.
HORIZON_SECONDS = 11 * 365 * 86400
NEVER_DUE = "its due time is no Unix time within the next 10 years"


class Envelope(msgspec.Struct, eq=False, kw_only=True):
    """A message as a queue stores it. Times are Unix times. Envelopes compare by identity."""

    id: str
    #: The encoded payload. `format` says how it is encoded.
    body: bytes
    format: Format = BINARY
    key: str | None = None
    headers: dict[str, Any] | None = None
    #: How many times the message has been leased, the present lease included.
    attempts: int = 0
    last_error: str | None = None
    #: From -100 to 100. Higher goes first.
    priority: int = 0
    #: When a delayed message becomes due.
    due_at: float | None = None
    #: When the message's time to live runs out.
    expires_at: float | None = None
    #: When it was set aside, if that is known. A driver stores it, or gives its service's own time.
    failed_at: float | None = None
    #: Why the stored message could not be read, if so. `body` then holds everything that was
    #: stored, and a driver must keep it unchanged.
    damage: str | None = None
    #: The driver's own note of the lease. It is never stored.
    receipt: Any = None

    @property
    def payload(self) -> Any:
        """The body, decompressed and decoded. Reading this raises if the body is not valid."""
        return decode(self.body, self.format)

    @property
    def deaths(self) -> int:
        """How many of its latest leases ended with no word from their worker.

        The count stops at four until a worker gives the message its last chance, and then at five.
        """
        return _DEATHS.get(self.last_error, 0)

    def record_deaths(self, count: int = 1) -> None:
        """For drivers: record that `count` more leases ended with no word from their worker."""
        for _ in range(min(count, MOST_DEATHS)):
            self.last_error = NEXT_ABANDONMENT.get(self.last_error or "", ABANDONED)

    def check_times(self, now: float) -> None:
        """For drivers: drop a due time or expiry that makes no sense, and note it as `damage`."""
        due_at, expires_at = self.due_at or 0, self.expires_at or 0
        if not isinstance(due_at, int | float) or not due_at <= now + HORIZON_SECONDS:  # NaN too
            self.due_at, self.damage = None, self.damage or NEVER_DUE
        elif due_at < 0:
            self.due_at = None
        if not isinstance(expires_at, int | float):
            self.expires_at, self.damage = None, self.damage or "its expiry is no Unix time"

    def __repr__(self) -> str:
        return f"<Envelope {self.id}, attempts={self.attempts}>"


class _Packed(msgspec.Struct, omit_defaults=True, gc=False):
    batchsender: int  # the version
    id: str
    content_type: str
    content_encoding: str | None = None
    key: str | None = None
    headers: dict[str, Any] | None = None
    headers_msgpack: bytes | None = None  # in base64, for those that JSON would change
    attempts: Annotated[int, msgspec.Meta(ge=0)] = 0
    last_error: str | None = None
    priority: int = 0
    due_at: float | None = None
    expires_at: float | None = None
    text: str | None = None
    base64: bytes | None = None
    failed_at: float | None = None


class _AnyEnvelopeVersion(msgspec.Struct):
    batchsender: int


_BEGINNING = b'{"batchsender":'
_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder(_Packed).decode


def pack(envelope: Envelope) -> bytes:
    """Encode an envelope as one line of JSON, for a service that stores only a body.

    The result is also safe to carry in XML.
    """
    body_format, headers = envelope.format, envelope.headers
    packed = _Packed(
        VERSION,
        envelope.id,
        body_format.content_type,
        body_format.content_encoding,
        envelope.key,
        headers,
        None,
        envelope.attempts,
        envelope.last_error,
        envelope.priority,
        envelope.due_at,
        envelope.expires_at,
        failed_at=envelope.failed_at,
    )
    if headers and msgspec.json.decode(_encode(headers)) != headers:
        packed.headers, packed.headers_msgpack = None, msgspec.msgpack.encode(headers)
    try:
        packed.text = envelope.body.decode()
    except UnicodeDecodeError:
        packed.base64 = envelope.body
    data = _encode(packed)
    if len(data) > 2 * len(envelope.body) + 500 and packed.text is not None:  # full of escapes
        packed.text, packed.base64 = None, envelope.body
        data = min(data, _encode(packed), key=len)
    if data.isascii():
        return data
    return data.replace("\ufffe".encode(), rb"\ufffe").replace("\uffff".encode(), rb"\uffff")


def unpack(data: bytes | str, bare_id: str) -> Envelope:
    """Decode what `pack` made. It never raises.

    Data that another program stored becomes the body of an envelope whose id is `bare_id`. A packed
    envelope that cannot be read comes back with `damage` set.
    """
    body = printable(data).encode() if isinstance(data, str) else data
    if not body.startswith(_BEGINNING):
        return Envelope(id=bare_id, body=body, format=TEXT if isinstance(data, str) else BINARY)
    try:
        packed = _decode(body)
        if packed.batchsender != VERSION:
            raise ValueError
        headers = packed.headers
        if packed.headers_msgpack is not None:
            headers = unpack_headers(packed.headers_msgpack)
    except (ValueError, RecursionError):
        return Envelope(id=bare_id, body=body, damage=_why_unreadable(body))
    envelope = Envelope(
        id=packed.id,
        body=packed.base64 or b"" if packed.text is None else packed.text.encode(),
        format=format_of(packed.content_type, packed.content_encoding),
        key=packed.key,
        headers=headers,
        attempts=packed.attempts and min(packed.attempts, MOST_ATTEMPTS),
        last_error=packed.last_error,
        priority=packed.priority and max(-HIGHEST_PRIORITY, min(packed.priority, HIGHEST_PRIORITY)),
        due_at=packed.due_at,
        expires_at=packed.expires_at,
        failed_at=packed.failed_at,
    )
    if packed.due_at:
        envelope.check_times(time.time())
        if envelope.damage:
            return Envelope(id=bare_id, body=body, damage=envelope.damage)
    return envelope


def with_its_longest_deaths(envelope: Envelope) -> Envelope:
    """A copy, for a driver to learn whether the service has room for the count of its deaths."""
    return msgspec.structs.replace(envelope, last_error=LAST_CHANCE)


def repack(envelope: Envelope) -> bytes:
    """Like `pack`, for a leased envelope. A damaged envelope is returned as it was stored."""
    return pack(envelope) if envelope.damage is None else envelope.body


def _why_unreadable(body: bytes) -> str:
    try:
        if (version := msgspec.json.decode(body, type=_AnyEnvelopeVersion).batchsender) > VERSION:
            return f"its envelope has format version {version}; upgrade batchsender, and retry it"
    except (ValueError, RecursionError):
        pass
    return "its envelope is damaged"
