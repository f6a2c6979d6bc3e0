"""What a store holds by its shards and its manifest alone, and whether its index may stand in for that."""

import os
import sqlite3
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from shutil import rmtree

from mmproj.errors import StoreError
from mmproj.store.index import INDEX, Index, checksum_of
from mmproj.store.manifest import Manifest
from mmproj.store.shard import Entry, Records, Shard, run_of, shard_names

LOST = "the shard that held its rows was damaged"


def is_current(index: Index, manifest: Manifest, folder: Path) -> bool:
    """Whether an index is undamaged, as far as can be told at once, and knows every shard."""
    try:
        if manifest.index is not None:
            return checksum_of(index.path) == manifest.index
        return index.shards().keys() >= set(shard_names(folder) if manifest.version == 1 else manifest.shards)
    except (OSError, sqlite3.DatabaseError):
        return False


def usable_index(folder: Path, manifest: Manifest) -> Index:
    """The store's own if it is current, and else one of the caller's own."""
    if is_current(index := Index(folder / INDEX), manifest, folder):
        return index
    index.close()
    return survey(folder, manifest)[0]


def check_own(name: str, records: Records, manifest: Manifest) -> None:
    """Format 1 did not say whose a shard is. Once such a store has its list, it takes no more shards of that kind."""
    is_own = name in manifest.shards or (records.owner or {"id": ""})["id"] in (manifest.id, *manifest.merged)
    if not is_own:
        whose = f"another store, of {records.owner['model']}" if records.owner else "another store"
        raise StoreError(f"shard {name} belongs to {whose}; move it out of this one")


def losses(index: Index, manifest: Manifest, unread: Iterable[str]) -> list[Entry]:
    """Failures for the keys that would be wrong without these shards: their rows are gone, or are an older version."""
    marked = ((name, *each) for name in unread for each in index.marked(manifest.shards.get(name, [])))
    stale = (entry.key for name, entry, run in marked if entry.digest and run < run_of(name))
    return [Entry(key, failure=LOST) for key in dict.fromkeys([*stale, *index.dangling()])]


def survey(folder: Path, manifest: Manifest, every_byte: bool = False) -> tuple[Index, dict[str, str]]:
    """An index in a temporary folder, built from the shards. And the faults, by the name of their shard."""
    index, faults, unread = Index(Path(tempfile.mkdtemp(prefix="mmproj-"), INDEX), create=True), {}, []
    weakref.finalize(index, _remove, index.path.parent, os.getpid())
    index.query("PRAGMA synchronous = OFF")
    for name in sorted({*manifest.shards, *shard_names(folder)} - {*manifest.retired}):
        shard, is_indexed = Shard(folder, name), False
        try:
            check_own(name, records := shard.records(), manifest)
            index.add(name, records, shard.places, None)
            is_indexed = True
            if every_byte:
                shard.verified()
        except StoreError as error:
            faults[name] = str(error).partition("; run")[0]
            unread += [name] * (not is_indexed)
    if unread or manifest.version == 1:
        index.withdraw(losses(index, manifest, unread))
    return index, faults


def _remove(folder: Path, maker: int) -> None:
    if os.getpid() == maker:  # a forked worker only borrows it
        rmtree(folder, ignore_errors=True)
