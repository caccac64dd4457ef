"""The format of the SQLite file, and the queries that a spool and a queue have in common."""

import sqlite3
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import msgspec

APPLICATION_ID = int.from_bytes(b"bsnd")
VERSION = 1
#: The most rows for one insert, which SQLite limits to 32,766 values.
MOST_ROWS = 2048

# A message's holder is one of these, or the id of a row in `holders`.
READY = 0
FAILED = -1
DELAYED = -2

#: For `IN`. Its one parameter is `as_json(values)`, so the list may have any length.
JSON_LIST = "(SELECT value FROM json_each(?))"
#: For `WHERE`. A sender that was taken for dead must not change rows that another may now hold.
OWNER_EXISTS = "EXISTS (SELECT 1 FROM owners WHERE id = ?)"

SCHEMA = (
    """CREATE TABLE messages (
        seq INTEGER PRIMARY KEY AUTOINCREMENT,
        channel TEXT NOT NULL,
        holder INTEGER NOT NULL, -- 0: ready, -1: failed, -2: delayed, or a holders.id
        priority INTEGER NOT NULL DEFAULT 0,
        id TEXT NOT NULL,
        key TEXT,
        headers BLOB, -- MessagePack
        content_type TEXT NOT NULL,
        content_encoding TEXT,
        accepted_at REAL NOT NULL, -- Unix time, like the next two
        due_at REAL,
        expires_at REAL,
        attempts INTEGER NOT NULL DEFAULT 0,
        last_error TEXT,
        body BLOB NOT NULL
    )""",
    "CREATE INDEX messages_by_holder ON messages (channel, holder, priority DESC)",
    "CREATE INDEX delayed_messages ON messages (channel, due_at) WHERE holder = -2",
    """CREATE TABLE holders ( -- a sender's messages of one channel, or a worker's lease
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        channel TEXT NOT NULL,
        owner INTEGER, -- the sender, while it lives
        expires_at REAL -- only for a lease
    )""",
    "CREATE TABLE owners (id INTEGER PRIMARY KEY AUTOINCREMENT) -- each locks FILE-owner<id>",
    """CREATE TABLE members ( -- of groups of jobs, those that are done
        name TEXT NOT NULL,
        member INTEGER NOT NULL,
        result BLOB NOT NULL,
        PRIMARY KEY (name, member)
    )""",
    "CREATE TABLE marks (name TEXT PRIMARY KEY, value TEXT NOT NULL) -- such as the last restart",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)


def as_json(values: Sequence[int | str]) -> str:
    return msgspec.json.encode(values).decode()


def channels_of(connection: sqlite3.Connection, holder: int | None = None) -> list[str]:
    """The channels that have any message or, with `holder`, any message of that holder.

    This is a loose index scan: it jumps from each channel to the next, and reads no other rows.
    """
    [[names]] = connection.execute(
        "WITH RECURSIVE hop(name) AS (SELECT min(channel) FROM messages UNION ALL "
        "SELECT (SELECT min(channel) FROM messages WHERE channel > name) FROM hop "
        "WHERE name IS NOT NULL) SELECT json_group_array(hex(name)) FROM hop "
        "WHERE name IS NOT NULL AND (:holder IS NULL OR "
        "EXISTS (SELECT 1 FROM messages WHERE channel = name AND holder = :holder))",
        {"holder": holder},
    )
    return [bytes.fromhex(name).decode() for name in msgspec.json.decode(names)]


def insert_messages(
    connection: sqlite3.Connection, columns: Mapping[str, Sequence[Any]], owner: int | None = None
) -> range:
    """Insert a row for each place in the columns, up to MOST_ROWS, and return their `seq` numbers.

    It is one statement, because each statement releases the GIL, and getting that back takes 5 ms
    if another thread is busy. A column whose values are all the same is bound only once.

    With `owner`, it inserts nothing and returns no numbers unless that owner still exists.
    """
    count = len(columns["id"])
    varying = {
        name: column
        for name, column in columns.items()
        if name == "id" or column.count(column[0]) < count
    }
    same = {name: column[0] for name, column in columns.items() if name not in varying}
    # The rows are padded to one of a few counts, so that compiled statements can be reused.
    padding = -count % (1 << max(0, count.bit_length() - 3))
    row = f"({', '.join('?' * len(varying))})"
    condition = "" if owner is None else f"WHERE {OWNER_EXISTS}"
    cursor = connection.execute(
        f"INSERT INTO messages ({', '.join([*same, *varying])}) SELECT {'?, ' * len(same)}* "
        f"FROM (VALUES {', '.join([row] * (count + padding))}) {condition} LIMIT ?",
        [
            *same.values(),
            *chain.from_iterable(zip(*varying.values(), strict=True)),
            *[0] * (padding * len(varying)),
            *([] if owner is None else [owner]),
            count,
        ],
    )
    end = (cursor.lastrowid or 0) + 1
    return range(end - cursor.rowcount, end)
