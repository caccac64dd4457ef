"""Turns a stream, gzipped or not, into pieces of text as soon as they arrive."""

import codecs
import io
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import BinaryIO

from .event import Unreadable

PIECE = 64 * 1024  # The most bytes that are read, or unpacked, at once.

_GZIP = b"\x1f\x8b"
_OTHER_ARCHIVES = {
    b"PK\x03\x04": "a ZIP archive or a spreadsheet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
}


def read_text(stream: BinaryIO) -> Iterator[str]:
    """No piece is empty. Bytes that are not UTF-8 become surrogates, so their line can be named."""
    utf8 = codecs.getincrementaldecoder("utf-8-sig")(errors="surrogateescape")
    decoder = io.IncrementalNewlineDecoder(utf8, translate=True)
    for piece in _read_bytes(stream):
        if text := decoder.decode(piece):
            yield text
    if text := decoder.decode(b"", final=True):
        yield text


def _read_bytes(stream: BinaryIO) -> Iterator[bytes]:
    pieces = iter(partial(stream.read, PIECE), b"")
    first = next(pieces, b"")
    if first == _GZIP[:1]:
        first += next(pieces, b"")
    for signature, kind in _OTHER_ARCHIVES.items():
        if first.startswith(signature):
            raise Unreadable(f"the input is {kind}; send takes JSON, plain or gzipped")
    whole = chain([first], pieces)
    return _gunzip(whole) if first.startswith(_GZIP) else whole


def _gunzip(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """`gzip.GzipFile` would wait for a pipe's next bytes before it unpacked those that it has."""
    member = None
    for packed in pieces:
        # Zeros may pad the space after a member.
        while member or (packed := packed.lstrip(b"\0")):
            member = member or zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
            try:
                unpacked = member.decompress(packed, PIECE)
            except zlib.error as error:
                cause = str(error).rpartition(": ")[2]
                raise Unreadable(
                    f"the gzip data is damaged ({cause}), and earlier lines may be too; "
                    "get a new copy"
                ) from None
            yield unpacked
            if member.eof:
                packed = member.unused_data
                member = None
            elif not (packed := member.unconsumed_tail) and not unpacked:
                break
    if member:
        raise Unreadable("the gzip data is truncated; get a whole copy")
