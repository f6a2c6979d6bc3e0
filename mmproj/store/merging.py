"""Joining stores. Shards never change, so the new store's are hard links to theirs."""

import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import groupby
from pathlib import Path

from mmproj.errors import StoreError
from mmproj.plumbing.files import partial_name
from mmproj.store.index import Index
from mmproj.store.ledger import locked, writes_to, writing
from mmproj.store.manifest import Manifest
from mmproj.store.opening import check_alike, clash
from mmproj.store.reader import Store
from mmproj.store.shard import SHARDS, Draft, Entry
from mmproj.store.survey import usable_index


def merge(stores: Iterable[str | os.PathLike[str]], out: str | os.PathLike[str]) -> Store:
    """Join stores into a new one, with no encoding and no copying. They stay as they are, and can then be deleted.

    Args:
        stores: Their folders, on the same file system as `out`.
        out: A new or empty folder. It appears whole or not at all.

    Raises:
        StoreError: If they are of other models or settings, give one key different embeddings, or are in use.

    Example:
        store = mmproj.merge(Path("parts").iterdir(), "embeddings")
    """
    named = [stores] if isinstance(stores, str | os.PathLike) else stores
    folders, folder = (
        list(dict.fromkeys(Path(each).expanduser().resolve() for each in named)),
        Path(out).expanduser().absolute(),
    )
    with ExitStack() as stack, writes_to(folder):
        check_alike(folders)
        if folder.exists() and any(folder.iterdir()):
            raise StoreError(f"{out} is not empty; merge into a new folder, and name this store among the others")
        for each in folders:
            stack.enter_context(locked(each))
        manifests = list(map(Manifest.read, folders))
        indexes = [stack.enter_context(closing(usable_index(*pair))) for pair in zip(folders, manifests, strict=True)]
        agreed = list(_shared_keys(folders, indexes))

        draft = partial_name(folder)
        stack.callback(shutil.rmtree, draft, ignore_errors=True)
        (draft / SHARDS).mkdir(parents=True)
        shards: dict[str, list[int]] = {}
        for source, manifest, index in zip(folders, manifests, indexes, strict=True):
            for name in {*manifest.shards, *index.shards()} - {*manifest.retired, *shards}:
                _link(source / SHARDS / name, draft / SHARDS / name)
                shards[name] = manifest.shards.get(name, [])
        maker = {name: value for name, value in manifests[0].owner.items() if name not in ("id", "merged")}
        ids = sorted({id for each in manifests for id in (each.id, *each.merged) if id})
        (joined := Manifest(**maker, shards=shards, merged=tuple(ids))).write(draft)
        with writing(draft, lambda *_: joined) as ledger:
            if ledger.damaged:
                raise StoreError(f"shard {ledger.damaged[0]} is damaged; run its store's job again, and then merge")
            # Even with no entries, this shard tells whose the others are if store.json is lost.
            (last := Draft(joined.owner)).records.entries.extend(agreed)
            ledger.commit(last.write(draft, ledger.run), last.records)
        draft.replace(folder)
    return Store(folder)


def _link(shard: Path, link: Path) -> None:
    try:
        link.hardlink_to(shard)
    except FileNotFoundError as error:
        raise StoreError(f"{shard} is missing; run its store's job again, and then merge") from error
    except OSError as error:
        way_out = "move the stores to one file system that has hard links, or give them all to open_store"
        raise StoreError(f"{shard} cannot be linked ({error.strerror}); {way_out}") from error


def _shared_keys(folders: Sequence[Path], indexes: Sequence[Index]) -> Iterator[Entry]:
    """What holds for each key that several stores know: rows go before a failure, and that before nothing."""
    with closing(sqlite3.connect("")) as table:  # on disk, so that memory stays flat
        table.execute("CREATE TABLE entries (key, digest, stamp, failure, store)")
        for number, index in enumerate(indexes):
            table.executemany(
                "INSERT INTO entries VALUES (?, ?, ?, ?, ?)", ((*each, number) for each in index.entries())
            )
        shared = "SELECT * FROM entries WHERE key IN (SELECT key FROM entries GROUP BY key HAVING count(*) > 1)"
        for key, rows in groupby(table.execute(f"{shared} ORDER BY key"), lambda row: row[0]):
            entries = {folders[row[-1]]: Entry(*row[:-1]) for row in rows}
            if len({each.digest for each in entries.values()} - {None}) > 1:
                raise clash(key, [folder for folder, each in entries.items() if each.digest])
            yield max(entries.values(), key=lambda each: (bool(each.digest), bool(each.failure)))
