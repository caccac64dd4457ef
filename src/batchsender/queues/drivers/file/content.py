"""What a message's file holds."""

import os

from msgspec.structs import replace

from ...._core.settings import MIB
from ...envelope import Envelope, pack, unpack
from .names import FileName

LARGEST_DROPPED = 64 * MIB


def read(path: str, file_name: FileName) -> Envelope | None:
    """None if another process has moved it."""
    try:
        with open(path, "rb") as file:
            if file_name.is_dropped and os.fstat(file.fileno()).st_size > LARGEST_DROPPED:
                why = f"its file has over {LARGEST_DROPPED // MIB} MiB; split it"
                envelope = Envelope(id=file_name.id, body=b"", damage=why)
            else:
                envelope = unpack(file.read(), file_name.id)
    except FileNotFoundError:
        return None
    except PermissionError:
        envelope = Envelope(id=file_name.id, body=b"", damage="its file may not be read; chown it")
    envelope.attempts = file_name.attempts
    if file_name.is_abandoned:
        envelope.record_deaths()
    if file_name.due_at is not None:
        envelope.due_at = file_name.due_at / 1e6
    return envelope


def content_of(envelope: Envelope, *, failed: bool) -> bytes:
    """Less what the name says. A failed message cannot expire, so to retry it is one rename."""
    expires_at = None if failed else envelope.expires_at
    return pack(replace(envelope, attempts=0, due_at=None, expires_at=expires_at))
