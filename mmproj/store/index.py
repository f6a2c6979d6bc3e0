"""index.sqlite: from a key to its rows. It holds nothing that the shards do not, so it can be rebuilt from them."""

import json
import os
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmproj.store.shard import Content, Entry, Records, run_of

INDEX = "index.sqlite"

# The default rollback journal, since a write-ahead log works neither on a shared folder nor on a read-only one.
_SCHEMA = """
BEGIN;
CREATE TABLE IF NOT EXISTS shards (name TEXT PRIMARY KEY, verified TEXT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS contents (
    id TEXT PRIMARY KEY, modality TEXT, start INT, tokens INT, levels INT, crc32 INT, layout TEXT, shard TEXT
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS entries (
    key TEXT PRIMARY KEY, content TEXT, stamp TEXT, failure TEXT, shard TEXT, run INT
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS failures ON entries (key) WHERE failure IS NOT NULL;
CREATE INDEX IF NOT EXISTS absent ON entries (key) WHERE content IS NULL;
COMMIT;
"""
_ADD_ENTRY = """
INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (key) DO UPDATE
SET (content, stamp, failure, shard, run) = (?2, ?3, ?4, ?5, ?6) WHERE run <= ?6
"""


class Index:
    """Each thread of each process gets a connection of its own."""

    def __init__(self, path: Path, create: bool = False) -> None:
        self.path, self._local = path, threading.local()
        self._mode = "rwc" if create else "rw"  # SQLite falls back to reading where it may not write
        if create:
            self._connection.executescript(_SCHEMA)

    @property
    def _connection(self) -> sqlite3.Connection:
        connections = vars(self._local)
        if (process := str(os.getpid())) not in connections:
            address = f"{self.path.absolute().as_uri()}?mode={self._mode}"
            connections[process] = sqlite3.connect(address, uri=True, timeout=120)
        return connections[process]

    def query(self, statement: str, *values: Any) -> list[Any]:
        """All the rows at once, so that no reader holds a lock that a job would wait for."""
        return self._connection.execute(statement, values).fetchall()

    def entry(self, key: str) -> Entry | None:
        rows = self.query("SELECT key, content, stamp, failure FROM entries WHERE key = ?", key)
        return Entry(*rows[0]) if rows else None

    def content(self, id: str) -> tuple[Content, str] | None:
        """With the name of its shard."""
        for *fields, layout, shard in self.query("SELECT * FROM contents WHERE id = ?", id):
            return Content._make([*fields, json.loads(layout)]), shard
        return None

    def keys(self) -> Iterator[str]:
        """Of embeddings, in sorted order."""
        statement = "SELECT key FROM entries WHERE key {} ? AND content IS NOT NULL ORDER BY key LIMIT 4096"
        page = self.query(statement.format(">="), "")
        while page:
            yield from (key for (key,) in page)
            page = self.query(statement.format(">"), page[-1][0])

    def count(self) -> int:
        return self.query(
            "SELECT (SELECT count(*) FROM entries) - (SELECT count(*) FROM entries WHERE content IS NULL)"
        )[0][0]

    def failures(self) -> dict[str, str]:
        return dict(self.query("SELECT key, failure FROM entries WHERE failure IS NOT NULL"))

    def shards(self) -> dict[str, str | None]:
        """Each shard, with the stamp that its file had when it was last known to be whole."""
        return dict(self.query("SELECT name, verified FROM shards"))

    def add(self, shard: str, records: Records, verified: str | None) -> None:
        """Commit a shard. It is in the store from this moment, and wholly."""
        with self._connection as connection:
            contents = ((*content[:-1], json.dumps(content.layout), shard) for content in records.contents)
            connection.executemany("INSERT OR IGNORE INTO contents VALUES (?, ?, ?, ?, ?, ?, ?, ?)", contents)
            connection.executemany(_ADD_ENTRY, ((*entry, shard, run_of(shard)) for entry in records.entries))
            connection.execute("INSERT OR REPLACE INTO shards VALUES (?, ?)", (shard, verified))

    def mark(self, shard: str, verified: str | None) -> None:
        with self._connection as connection:
            connection.execute("UPDATE shards SET verified = ? WHERE name = ?", (verified, shard))

    def depending_on(self, shard: str) -> list[str]:
        """The keys whose rows or entry lie in a shard."""
        within = "shard = ?1 OR content IN (SELECT id FROM contents WHERE shard = ?1)"
        return [
            key for (key,) in self.query(f"SELECT key FROM entries WHERE content IS NOT NULL AND ({within})", shard)
        ]

    def dangling(self) -> list[str]:
        """The keys whose rows are in no shard."""
        return [
            key
            for (key,) in self.query(
                "SELECT key FROM entries WHERE content NOT IN (SELECT id FROM contents) AND content IS NOT NULL"
            )
        ]

    def remove(self, shard: str) -> None:
        with self._connection as connection:
            connection.execute("DELETE FROM contents WHERE shard = ?", (shard,))
            connection.execute("DELETE FROM shards WHERE name = ?", (shard,))

    def close(self) -> None:
        for connection in vars(self._local).values():
            connection.close()
        vars(self._local).clear()
