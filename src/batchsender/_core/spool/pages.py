"""Reads messages from the pages of a damaged file, as https://sqlite.org/fileformat2.html has them.

SQLite reaches a row only through the header, the schema and every page above it, and Python has no
binding for SQLite's recovery extension. This reader looks at each page separately, so a damaged
page costs only its own rows. A spool keeps no free pages, so no deleted row comes back.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from io import BytesIO
from types import NoneType
from typing import Any, BinaryIO

from .schema import APPLICATION_ID, DELAYED, VERSION
from .write_ahead_log import read_commits

_MAGIC = b"SQLite format 3\0"
_USUAL_PAGE_SIZE = 4096
_TABLE_LEAF = 13
#: By the first byte of an index page: the size of its header, and of each cell's child pointer.
_INDEX_PAGES = {2: (12, 4), 10: (8, 0)}
#: An entry of `messages_by_holder` has this many values, and that of no other index does.
_VALUES_IN_AN_INDEX_ENTRY = 4
#: A `seq` or a holder above this is garbled.
_HIGHEST_NUMBER = 2**56
#: A file with no header is searched this far for a message.
_PAGES_TO_RECOGNIZE = 5000
#: An empty spool has a root page for each table and index, and its second page lists them.
_ROOT_PAGES = 10

_TEXT = (str, NoneType)
_TIME = (int, float, NoneType)
#: The types of the columns of `messages`. SQLite stores `seq` apart, and a NULL in its place.
_COLUMN_TYPES: tuple[type | tuple[type, ...], ...] = (
    *(NoneType, str, int, int, str, _TEXT, (bytes, NoneType), str, _TEXT),
    *((int, float), _TIME, _TIME, int, _TEXT, (bytes, str)),
)
#: What reading garbled bytes can raise.
_GARBLED = (ValueError, IndexError, struct.error)


@contextmanager
def open_pages(path: str) -> Iterator["Pages"]:
    """Closing the file drops this process's SQLite locks on it, so it must be out of use."""
    with ExitStack() as stack:
        yield Pages(stack.enter_context(open(path, "rb")), stack.enter_context(_open_log(path)))


def log_has_a_gap(path: str) -> bool:
    """Whether SQLite would drop commits. It takes no locks on the log, so reading that is safe."""
    with _open_log(path) as log:
        return read_commits(log, _USUAL_PAGE_SIZE).has_a_gap


def _open_log(path: str) -> BinaryIO:
    try:
        return open(f"{path}-wal", "rb")
    except FileNotFoundError:
        return BytesIO()


class Pages:
    """Owns a view of a file with its write-ahead log laid over it, and the counts of a reading."""

    def __init__(self, file: BinaryIO, log: BinaryIO) -> None:
        self._file = file
        self._log = log
        self._header = file.read(100)
        size = int.from_bytes(self._header[16:18])
        is_valid = self._header.startswith(_MAGIC) and size >= 512 and size.bit_count() == 1
        self._size = size if is_valid else _USUAL_PAGE_SIZE
        self._commits = read_commits(log, self._size)
        self._count = self._commits.page_count or file.seek(0, os.SEEK_END) // self._size
        #: How many messages the index has listed so far.
        self.indexed = 0

    def is_a_spool(self) -> bool:
        """Whether it is one of this format version, by its header or else by what it holds."""
        header = self._page(1) or self._header
        # A new spool has neither number until its log is first copied to the file.
        if header.startswith(_MAGIC) and any(header[60:72]):
            numbers = (int.from_bytes(header[60:64]), int.from_bytes(header[68:72]))
            return numbers == (VERSION, APPLICATION_ID)
        lists_the_roots = self._page(2).startswith(b"\1\0\0\0\0" * _ROOT_PAGES + b"\0")
        is_empty = lists_the_roots and self._count == 2 + _ROOT_PAGES
        return not header or is_empty or any(self.messages(_PAGES_TO_RECOGNIZE))

    def is_cut_short(self) -> bool:
        header = self._page(1) or self._header
        last_page = int.from_bytes(header[28:32]) if header.startswith(_MAGIC) else 1
        return not self._page(last_page)

    def messages(self, most_pages: int = _HIGHEST_NUMBER) -> Iterator[list[Any]]:
        """Every row of `messages` that is whole, with all of its columns."""
        for number in range(2, min(self._count, most_pages) + 1):
            page = self._page(number)
            with suppress(*_GARBLED):
                if page[0] == _TABLE_LEAF:
                    yield from self._messages_in(page)
                elif page[0] in _INDEX_PAGES:
                    self.indexed += _count_index_entries(page)

    def _page(self, number: int) -> bytes:
        """It is empty if it cannot be read whole."""
        offset = self._commits.offsets.get(number)
        source = self._file if offset is None else self._log
        try:
            source.seek((number - 1) * self._size if offset is None else offset)
            page = source.read(self._size)
        except OSError:
            return b""
        return page if len(page) == self._size else b""

    def _messages_in(self, page: bytes) -> Iterator[list[Any]]:
        for start in _cell_offsets(page, 8):
            try:
                size, position = _varint(page, start)
                seq, position = _varint(page, position)
                row = _values(self._record(page, position, size))
            except _GARBLED:
                continue
            if len(row) == len(_COLUMN_TYPES) and all(map(isinstance, row, _COLUMN_TYPES)):
                row[0] = seq
                if 0 < seq < _HIGHEST_NUMBER and DELAYED <= row[2] < _HIGHEST_NUMBER:
                    yield row

    def _record(self, page: bytes, start: int, size: int) -> bytes:
        """A record that is too large for its page goes on in a chain of overflow pages."""
        most = self._size - 35
        if size <= most:
            return page[start : start + size]
        if size > self._count * self._size:
            raise ValueError("the record is larger than the file")
        least = (self._size - 12) * 32 // 255 - 23
        local = least + (size - least) % (self._size - 4)
        end = start + (local if local <= most else least)
        record = bytearray(page[start:end])
        following = int.from_bytes(page[end : end + 4])
        while following and len(record) < size and (page := self._page(following)):
            following = int.from_bytes(page[:4])
            record += page[4:]
        if following or len(record) < size:
            raise ValueError("the chain of overflow pages is broken")
        return bytes(record[:size])


def _cell_offsets(page: bytes, header_size: int) -> tuple[int, ...]:
    return struct.unpack_from(f">{int.from_bytes(page[3:5])}H", page, header_size)


def _count_index_entries(page: bytes) -> int:
    header_size, pointer_size = _INDEX_PAGES[page[0]]
    offsets = _cell_offsets(page, header_size)
    _, start = _varint(page, offsets[0] + pointer_size)
    layout, _ = _layout(page[start : start + page[start]])
    return len(offsets) if len(layout) == _VALUES_IN_AN_INDEX_ENTRY else 0


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """The number, and the position after it."""
    number = 0
    for end, byte in enumerate(data[position : position + 8], position + 1):
        number = number << 7 | byte & 0x7F
        if byte < 0x80:
            return number, end
    raise ValueError("no number in a spool is this large")


@lru_cache(maxsize=256)
def _layout(header: bytes) -> tuple[list[tuple[int, slice]], int]:
    """Each value's serial type and place in the record, and the size of the record."""
    end, position = _varint(header, 0)
    layout = []
    while position < len(header):
        kind, position = _varint(header, position)
        size = (0, 1, 2, 3, 4, 6, 8, 8, 0, 0)[kind] if kind < 12 else (kind - 12) // 2
        layout.append((kind, slice(end, end + size)))
        end += size
    return layout, end


def _values(record: bytes) -> list[Any]:
    layout, size = _layout(record[: record[0]])
    if size != len(record):
        raise ValueError("the record's header does not match its size")
    values: list[Any] = []
    for kind, place in layout:
        if kind >= 12:
            values.append(record[place].decode() if kind % 2 else record[place])
        elif kind == 0:
            values.append(None)
        elif kind >= 8:
            values.append(kind - 8)
        elif kind == 7:
            values.append(struct.unpack(">d", record[place])[0])
        else:
            values.append(int.from_bytes(record[place], signed=True))
    return values
