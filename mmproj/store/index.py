"""index.sqlite: from a key to its rows. It holds nothing that the shards do not, so it can be rebuilt from them."""

import json
import os
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote

import xxhash

from mmproj.store.manifest import mark_of
from mmproj.store.shard import Entry, Location, Places, Records, run_of

INDEX = "index.sqlite"

# The default rollback journal, since a write-ahead log works neither on a shared folder nor on a read-only one.
_SCHEMA = """
BEGIN;
CREATE TABLE IF NOT EXISTS shards (name TEXT PRIMARY KEY, verified TEXT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS places (shard TEXT PRIMARY KEY, tensors TEXT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS contents (
    id TEXT PRIMARY KEY, modality TEXT, start INT, tokens INT, levels INT, crc32 INT, layout TEXT, shard TEXT
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS entries (
    key TEXT PRIMARY KEY, content TEXT, stamp TEXT, failure TEXT, shard TEXT, run INT
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS failures ON entries (key) WHERE failure IS NOT NULL;
CREATE INDEX IF NOT EXISTS by_shard ON entries (shard);
CREATE INDEX IF NOT EXISTS rows_by_shard ON contents (shard);
CREATE INDEX IF NOT EXISTS absent ON entries (key) WHERE content IS NULL;
COMMIT;
"""
_ADD_ENTRY = """
INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (key) DO UPDATE
SET (content, stamp, failure, shard, run) = (?2, ?3, ?4, ?5, ?6) WHERE run <= ?6
"""


def checksum_of(path: Path) -> str:
    """SQLite has none of its own, and would serve a flipped bit."""
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def address_of(path: PurePath) -> str:
    """`Path.as_uri` makes a host of a Windows share's server, which SQLite refuses. It must stay in the path."""
    text = quote(os.fsencode(path.as_posix()), safe="/:")
    return f"file://{text}" if text.startswith("/") else f"file:///{text}"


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
            address = f"{address_of(self.path.absolute())}?mode={self._mode}"
            connections[process] = sqlite3.connect(address, uri=True, timeout=120)
        return connections[process]

    def query(self, statement: str, *values: Any) -> list[Any]:
        """All the rows at once, so that no reader holds a lock that a job would wait for."""
        return self._connection.execute(statement, values).fetchall()

    def entry(self, key: str) -> Entry | None:
        rows = self.query("SELECT key, content, stamp, failure FROM entries WHERE key = ?", key)
        return Entry(*rows[0]) if rows else None

    def location(self, id: str) -> tuple[Location, str] | None:
        """With the name of its shard."""
        return next(self._locations("id", id), None)

    def locations_in(self, shard: str) -> list[Location]:
        return sorted(
            (location for location, _ in self._locations("shard", shard)), key=lambda location: location.start
        )

    def _locations(self, column: str, value: str) -> Iterator[tuple[Location, str]]:
        for *fields, layout, shard in self.query(f"SELECT * FROM contents WHERE {column} = ?", value):
            yield Location._make([*fields, json.loads(layout)]), shard

    def places(self, shard: str) -> Places | None:
        """None if the shard is unknown, or was indexed in format 1."""
        with suppress(sqlite3.OperationalError):
            for (tensors,) in self.query("SELECT tensors FROM places WHERE shard = ?", shard):
                return json.loads(tensors)
        return None

    def modalities(self) -> set[str]:
        return {modality for (modality,) in self.query("SELECT DISTINCT modality FROM contents")}

    def is_sound(self) -> bool:
        """Whether it exists, and SQLite finds its pages in order."""
        try:
            return self.query("PRAGMA quick_check") == [("ok",)]
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname in ("SQLITE_BUSY", "SQLITE_READONLY_ROLLBACK"):  # no sign of damage
                raise
            return False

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

    def add(self, shard: str, records: Records, places: Places, verified: str | None) -> None:
        """Commit a shard. It is in the store from this moment, and wholly."""
        with self._connection as connection:
            locations = ((*location[:-1], json.dumps(location.layout), shard) for location in records.locations)
            connection.executemany("INSERT OR REPLACE INTO contents VALUES (?, ?, ?, ?, ?, ?, ?, ?)", locations)
            connection.executemany(_ADD_ENTRY, ((*entry, shard, run_of(shard)) for entry in records.entries))
            connection.execute("INSERT OR REPLACE INTO shards VALUES (?, ?)", (shard, verified))
            connection.execute("INSERT OR REPLACE INTO places VALUES (?, ?)", (shard, json.dumps(places)))

    def withdraw(self, failures: list[Entry]) -> None:
        """For a reader's own index, which no shard has to agree with."""
        with self._connection as connection:
            statement = "UPDATE entries SET (content, stamp, failure) = (?2, ?3, ?4) WHERE key = ?1"
            connection.executemany(statement, failures)

    def mark(self, shard: str, verified: str | None) -> None:
        with self._connection as connection:
            connection.execute("UPDATE shards SET verified = ? WHERE name = ?", (verified, shard))

    def stamps(self) -> Iterator[tuple[str, str]]:
        """The keys that came from files, each with its stamp."""
        return self._connection.execute("SELECT key, stamp FROM entries WHERE stamp IS NOT NULL")

    def entries(self) -> Iterator[Entry]:
        """All of them. The caller holds the store's lock, since no job can commit meanwhile."""
        return map(Entry._make, self._connection.execute("SELECT key, content, stamp, failure FROM entries"))

    def in_use(self) -> dict[str, set[str]]:
        """For each shard, the ids of its rows that some key refers to."""
        found = defaultdict(set)
        statement = "SELECT shard, id FROM contents WHERE id IN (SELECT content FROM entries)"
        for shard, id in self._connection.execute(statement):
            found[shard].add(id)
        return found

    def entries_in(self, shard: str) -> list[Entry]:
        """Those of a shard that still hold."""
        rows = self.query("SELECT key, content, stamp, failure FROM entries WHERE shard = ?", shard)
        return list(map(Entry._make, rows))

    def depending_on(self, shard: str) -> list[Entry]:
        """The entries that lie in a shard, or whose rows do."""
        within = "shard = ?1 OR content IN (SELECT id FROM contents WHERE shard = ?1)"
        return list(
            map(Entry._make, self.query(f"SELECT key, content, stamp, failure FROM entries WHERE {within}", shard))
        )

    def marked(self, marks: Collection[int]) -> list[tuple[Entry, int]]:
        """The entries whose keys have these marks, each with its run."""
        wanted, statement = set(marks), "SELECT key, content, stamp, failure, run FROM entries"
        rows = self._connection.execute(statement) if wanted else ()
        return [(Entry(*fields), run) for *fields, run in rows if mark_of(fields[0]) in wanted]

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
            connection.execute("DELETE FROM places WHERE shard = ?", (shard,))
            connection.execute("DELETE FROM shards WHERE name = ?", (shard,))

    def close(self) -> None:
        for connection in vars(self._local).values():
            connection.close()
        vars(self._local).clear()
