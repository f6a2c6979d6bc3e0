"""Reading a store. It needs no model, takes no lock, and writes nothing to the store's folder."""

import os
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mmproj.embedding import Embedding
from mmproj.errors import StoreError
from mmproj.store.index import INDEX, Index
from mmproj.store.manifest import Manifest
from mmproj.store.shard import Shard, shard_names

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
    """Keys, in sorted order, to Embeddings. Items appear as a running job commits them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder.absolute(), Manifest.read(folder)
        self._dtype = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(
            self.manifest.settings["dtype"], torch.float32
        )
        self._shard = lru_cache(maxsize=256)(partial(Shard, self.folder))
        self._index = Index(self.folder / INDEX)
        try:
            self._index.shards()
        except sqlite3.DatabaseError:
            self._rebuild_index()

    def _rebuild_index(self) -> None:
        """In a temporary folder, for this reader alone."""
        self._scratch = tempfile.TemporaryDirectory(prefix="mmproj-")
        self._index = Index(Path(self._scratch.name, INDEX), create=True)
        self._index.query("PRAGMA synchronous = OFF")
        for name in shard_names(self.folder):
            with suppress(StoreError):  # `verify` names it
                self._index.add(name, Shard(self.folder, name).records(), None)

    @property
    def failures(self) -> dict[str, str]:
        """The keys that gave no embedding, each with the cause."""
        return self._ask(Index.failures)

    def __getitem__(self, key: Key) -> Embedding:
        entry = self._ask(Index.entry, key_text(key))
        if entry is None or entry.content is None:
            raise KeyError(f"{key} failed: {entry.failure}" if entry and entry.failure else key)
        if (found := self._ask(Index.content, entry.content)) is None:
            raise StoreError(f"the shard that held {key} is lost; run the job again")
        return self._shard(found[1]).embedding(found[0], self._dtype, self.manifest.fingerprint)

    def __contains__(self, key: Any) -> bool:
        entry = self._ask(Index.entry, key_text(key))
        return entry is not None and entry.content is not None

    def __iter__(self) -> Iterator[str]:
        return self._index.keys()

    def __len__(self) -> int:
        return self._ask(Index.count)

    def _ask(self, question: Any, *args: str) -> Any:
        try:
            return question(self._index, *args)
        except sqlite3.DatabaseError as error:
            raise StoreError(f"{self._index.path} cannot be read ({error}); if it is damaged, delete it") from error

    def verify(self) -> Report:
        """Check every byte of every shard. Damaged ones are marked, if that is allowed, for the next job to redo."""
        damaged, names = {}, sorted({*self._ask(Index.shards), *shard_names(self.folder)})
        for name in names:
            try:
                Shard(self.folder, name).verified()
            except StoreError as error:
                damaged[name] = str(error).partition("; run")[0]
                with suppress(sqlite3.DatabaseError):
                    self._index.mark(name, None)
        if (verdict := self._ask(Index.query, "PRAGMA quick_check")) != [("ok",)]:
            raise StoreError(f"{self._index.path} is damaged ({verdict[0][0]}); delete it, and it will be rebuilt")
        totals = "SELECT modality, count(*), sum(tokens) FROM entries JOIN contents ON content = id GROUP BY modality"
        rows = self._ask(Index.query, totals)
        nbytes = sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())
        return Report(
            {kind: count for kind, count, _ in rows}, sum(row[2] for row in rows), len(names), nbytes, damaged
        )

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Store, (self.folder,)

    def __repr__(self) -> str:
        return f"<Store of {len(self)} embeddings by {self.manifest.model} in {self.folder}>"


def open_store(folder: str | os.PathLike[str]) -> Store:
    return Store(Path(folder).expanduser())
