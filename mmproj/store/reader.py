"""Reading a store. It needs no model, takes no lock, and writes nothing to the store's folder."""

import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from mmproj.errors import StoreError
from mmproj.plumbing.files import stamp_of
from mmproj.spec.embedding import Embedding
from mmproj.store.index import INDEX, Index
from mmproj.store.manifest import MANIFEST, Manifest
from mmproj.store.shard import SHARDS, Entry, Shard
from mmproj.store.survey import is_current, survey, usable_index

Key = str | int | os.PathLike[str]


def key_text(key: Key) -> str:
    """A file name that is not valid Unicode is written with escapes."""
    text = os.fsencode(key).decode(errors="surrogateescape") if isinstance(key, os.PathLike) else str(key)
    return text.encode(errors="backslashreplace").decode()


class Report(NamedTuple):
    """What `verify` found."""

    items: dict[str, int]
    tokens: int
    shards: int
    nbytes: int
    damaged: dict[str, str]


class Store(Mapping[str, Embedding]):
    """Keys, in sorted order, to Embeddings. Items appear as a running job commits them.

    `open_store` makes one. It needs no model, and can go to DataLoader workers.

    Attributes:
        folder: Where it lies.
        manifest: What made it: `model`, `revision`, `fingerprint`, `settings` and `storage`.

    Raises:
        KeyError: For a key that it lacks, with the cause if that has failed.
        StoreError: For a key whose rows are damaged.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self._seen: str | None = None
        self._head, self._shard = self.folder / MANIFEST, lru_cache(maxsize=4096)(self._open_shard)
        self._refresh()

    def _refresh(self) -> None:
        """Every commit replaces the manifest. The index may then be a new file, or be current at last."""
        if (stamp := stamp_of(self._head)) != self._seen or stamp is None:
            self.manifest: Manifest = Manifest.read(self.folder)
            self._index, self._seen = usable_index(self.folder, self.manifest), stamp

    def _open_shard(self, name: str) -> Shard:
        return Shard(self.folder, name, self._ask(Index.places, name))

    @property
    def failures(self) -> dict[str, str]:
        """The keys that gave no embedding, each with the cause."""
        self._refresh()
        return self._ask(Index.failures)

    def __getitem__(self, key: Key) -> Embedding:
        if (entry := self._entry(key)) is None or entry.digest is None:
            raise KeyError(f"{key} failed: {entry.failure}" if entry and entry.failure else key)
        if (found := self._ask(Index.location, entry.digest)) is None:
            raise StoreError(f"the shard that held {key} is lost; run the job again")
        return self._shard(found[1]).embedding(found[0], self.manifest.fingerprint, self.manifest.settings)

    def _entry(self, key: Key) -> Entry | None:
        """A file is also found under its path as it was typed, such as ./a.png or ~/a.png."""
        self._refresh()
        if (entry := self._ask(Index.entry, key_text(key))) is None and isinstance(key, str | os.PathLike):
            entry = self._ask(Index.entry, key_text(Path(os.path.expanduser(key))))  # noqa: PTH111
            return entry if entry and (entry.stamp or entry.failure) else None
        return entry

    def __contains__(self, key: Any) -> bool:
        return (entry := self._entry(key)) is not None and entry.digest is not None

    def __iter__(self) -> Iterator[str]:
        self._refresh()
        return self._index.keys()

    def __len__(self) -> int:
        self._refresh()
        return self._ask(Index.count)

    def _ask(self, question: Any, *args: str) -> Any:
        try:
            return question(self._index, *args)
        except sqlite3.DatabaseError as error:
            raise StoreError(f"{self._index.path} cannot be read ({error}); if it is damaged, delete it") from error

    def verify(self) -> Report:
        """Check that every shard is there, is this store's, and has every byte right. The index is not relied on.

        A damaged shard is touched, if that is allowed, so that the next job looks at it.
        """
        manifest, shared = Manifest.read(self.folder), Index(self.folder / INDEX)
        is_trusted = is_current(shared, manifest, self.folder) and shared.is_sound()
        if is_trusted and manifest.version == 1:  # its index is all that lists its shards
            manifest = replace(manifest, shards={name: [] for name in shared.shards()})
        # Without a checksum a job may be building it. One that SQLite cannot open is as good as deleted.
        is_stale = not is_trusted and manifest.index and shared.is_sound()
        shared.close()
        index, damaged = survey(self.folder, manifest, every_byte=True)
        for name in damaged:
            with suppress(OSError):
                os.utime(self.folder / SHARDS / name)
        if is_stale:
            damaged[INDEX] = f"{INDEX} is stale or damaged, so it is not used"
        totals = "SELECT modality, count(*), sum(tokens) FROM entries JOIN contents ON content = id GROUP BY modality"
        rows, shards = index.query(totals), len({*index.shards(), *damaged} - {INDEX})
        nbytes = sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())
        return Report({kind: count for kind, count, _ in rows}, sum(row[2] for row in rows), shards, nbytes, damaged)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Store, (self.folder,)

    def __repr__(self) -> str:
        return f"<Store of {len(self)} embeddings by {self.manifest.model} in {self.folder}>"


def open_store(folder: str | os.PathLike[str]) -> Store:
    """A store, as a Mapping of key to Embedding.

    Args:
        folder: What `embed` was given as `out`.

    Raises:
        StoreError: If the folder holds no store.

    Example:
        store = mmproj.open_store("embeddings")
        store["photos/cat.jpg"].tensor, store.failures
    """
    return Store(Path(folder).expanduser())
