"""A store as a Mapping. Reading needs no model, takes no lock, and writes nothing to the store's folder."""

import os
import sqlite3
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mmproj.errors import StoreError
from mmproj.plumbing.files import stamp_of
from mmproj.spec.config import Modality
from mmproj.spec.embedding import Embedding
from mmproj.store.exporting import export
from mmproj.store.index import INDEX, Index
from mmproj.store.keys import Key, key_text
from mmproj.store.manifest import MANIFEST, Manifest
from mmproj.store.shard import SHARDS, Damaged, Entry, Location, Shard
from mmproj.store.survey import is_current, survey, usable_index
from mmproj.store.upkeep import editing, forget, reclaim, without_files


class Report(NamedTuple):
    """What `verify` found."""

    items: dict[str, int]
    tokens: int
    shards: int
    nbytes: int
    damaged: dict[str, str]


class Embeddings(Mapping[str, Embedding]):
    """What one store and several have in common."""

    def export(self, path: str | os.PathLike[str], *, pooled: bool = False, only: Modality | None = None) -> int:
        """Write the embeddings in float32, with their keys, for other tools. Returns how many they are.

        Args:
            path: A file that ends in .parquet or .npz. It is replaced whole or not at all.
            pooled: One vector for each item, the mean of its tokens. It finds similar items, but is not CLIP's:
                it shares no space with text.
            only: Take this modality alone.

        Raises:
            StoreError: If there is nothing to export, or the file cannot be written.
        """
        items = ((key, self[key]) for key in self if only in (None, self.outline(key).modality))
        return export(items, Path(path).expanduser(), pooled)

    @abstractmethod
    def outline(self, key: Key) -> Embedding:
        """An embedding's length and layout, with no rows read. Its tensor is on the meta device."""


class Store(Embeddings):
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
        with suppress(Damaged):  # its rows may have been moved just now, to reclaim space
            return self._read(key)
        return self._read(key)

    def _read(self, key: Key) -> Embedding:
        location, shard = self._location(key)
        return self._shard(shard).embedding(location, self.manifest.fingerprint, self.manifest.settings)

    def outline(self, key: Key) -> Embedding:
        """An embedding's length and layout, with no rows read. Its tensor is on the meta device."""
        location, shard = self._location(key)
        rows = torch.empty((location.tokens, *self._shard(shard).places[location.modality][1]), device="meta")
        maker = self.manifest.fingerprint, self.manifest.settings
        outline = Embedding.of([rows] * location.levels, location.modality, location.layout, *maker)
        return replace(outline, address=f"{location.id}/{location.crc32}")

    def at(self, address: str) -> Embedding | None:
        """The embedding whose outline has this address. None if it is not here, or its rows are now others."""
        self._refresh()
        digest, _, checksum = address.rpartition("/")
        if (found := self._ask(Index.location, digest)) is None or str(found[0].crc32) != checksum:
            return None
        return self._shard(found[1]).embedding(found[0], self.manifest.fingerprint, self.manifest.settings)

    def _location(self, key: Key) -> tuple[Location, str]:
        if (entry := self.entry(key)) is None or entry.digest is None:
            raise KeyError(f"{key} failed: {entry.failure}" if entry and entry.failure else key)
        if (found := self._ask(Index.location, entry.digest)) is None:
            raise StoreError(f"the shard that held {key} is lost; run the job again")
        return found

    def entry(self, key: Key) -> Entry | None:
        """What it knows of a key. A file is also found under its path as it was typed, such as ./a.png or ~/a.png."""
        self._refresh()
        if (entry := self._ask(Index.entry, key_text(key))) is None and isinstance(key, str | os.PathLike):
            entry = self._ask(Index.entry, key_text(Path(os.path.expanduser(key))))  # noqa: PTH111
            return entry if entry and (entry.stamp or entry.failure) else None
        return entry

    def __contains__(self, key: Any) -> bool:
        return (entry := self.entry(key)) is not None and entry.digest is not None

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

    def remove(self, keys: Key | Iterable[Key]) -> None:
        """Forget keys, of embeddings or of failures. Their rows take space until `reclaim`.

        Raises:
            StoreError: If it lacks one of them, or a job is writing to it. Nothing is removed then.
        """
        named = [keys] if isinstance(keys, str | int | os.PathLike) else list(keys)
        with editing(self.folder) as ledger:
            entries = list(map(self.entry, named))
            for key, entry in zip(named, entries, strict=True):
                if entry is None or not (entry.digest or entry.failure):
                    raise StoreError(f"{self.folder} has no key {str(key)!r}; nothing was removed")
            forget(ledger, (entry.key for entry in entries if entry))

    def prune(self, dry_run: bool = False) -> list[str]:
        """Remove the keys that are the paths of files that are gone, and return them.

        Args:
            dry_run: Only return them.

        Raises:
            StoreError: If none of the files is there, as from another working folder or without their disk.
        """
        if dry_run:
            self._refresh()
            return self._ask(without_files)
        with editing(self.folder) as ledger:
            forget(ledger, gone := without_files(ledger.index))
        return gone

    def reclaim(self) -> int:
        """Free the space of rows that were removed or replaced, and return its bytes. Readers may go on meanwhile.

        Raises:
            StoreError: If a job is writing to it, or a shard that has to be written again is damaged.
        """
        with editing(self.folder) as ledger:
            return reclaim(ledger)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Store, (self.folder,)

    def __repr__(self) -> str:
        return f"<Store of {len(self)} embeddings by {self.manifest.model} in {self.folder}>"
