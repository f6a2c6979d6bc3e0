"""Opening one store, or several as one."""

import heapq
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, overload

from mmproj.errors import StoreError
from mmproj.spec.embedding import Embedding
from mmproj.store.keys import Key
from mmproj.store.manifest import Manifest
from mmproj.store.reader import Embeddings, Store


class Stores(Embeddings):
    """Several stores of one model and settings, read as one. `open_store` makes it.

    Attributes:
        stores: Each of them.

    Raises:
        StoreError: For a key that has different embeddings in two of them.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        check_alike(folders)
        self.stores = list(map(Store, folders))

    @property
    def failures(self) -> dict[str, str]:
        """The keys that gave no embedding in any of them, each with the cause."""
        return {key: cause for store in self.stores for key, cause in store.failures.items() if key not in self}

    def _holder(self, key: Key) -> Store:
        entries = [(store, entry) for store in self.stores if (entry := store.entry(key))]
        holders = {entry.digest: store for store, entry in entries if entry.digest}
        if len(holders) > 1:
            raise clash(str(key), [store.folder for store in holders.values()])
        return [*holders.values(), *(store for store, entry in entries if entry.failure), *self.stores][0]

    def __getitem__(self, key: Key) -> Embedding:
        return self._holder(key)[key]

    def outline(self, key: Key) -> Embedding:
        """An embedding's length and layout, with no rows read. Its tensor is on the meta device."""
        return self._holder(key).outline(key)

    def __contains__(self, key: Any) -> bool:
        return any(key in store for store in self.stores)

    def __iter__(self) -> Iterator[str]:
        return (key for key, _ in groupby(heapq.merge(*self.stores)))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<{len(self.stores)} stores by {self.stores[0].manifest.model}>"


def check_alike(folders: Sequence[Path]) -> None:
    """Refuse stores whose embeddings are not made in the same way."""
    if not folders:
        raise StoreError("no store was given")
    described = (Manifest.read(folder) for folder in folders)
    first, *others = ({"fingerprint": m.fingerprint, "storage": m.storage, **m.settings} for m in described)
    for folder, other in zip(folders[1:], others, strict=True):
        if key := next((key for key in first | other if first.get(key) != other.get(key)), None):
            raise StoreError(
                f"{folders[0]} and {folder} are of different {'models' if key == 'fingerprint' else 'settings'}: "
                f"{key} is {first.get(key)!r} in one and {other.get(key)!r} in the other"
            )


def clash(key: str, folders: Sequence[Path]) -> StoreError:
    return StoreError(f"{key!r} has different embeddings in {folders[0]} and {folders[-1]}; remove it from one")


Folder = str | os.PathLike[str]


@overload
def open_store(folder: Folder) -> Store: ...
@overload
def open_store(folder: Folder | Iterable[Folder], *others: Folder) -> Store | Stores: ...
def open_store(folder: Folder | Iterable[Folder], *others: Folder) -> Store | Stores:
    """A store, or several as one, as a Mapping of key to Embedding.

    Args:
        folder: What `embed` was given as `out`, or a list of such folders.
        others: More of them.

    Raises:
        StoreError: If a folder holds no store, or they are of different models or settings.

    Example:
        store = mmproj.open_store("embeddings")
        store["photos/cat.jpg"].tensor, store.failures
    """
    is_one = isinstance(folder, str | os.PathLike)
    folders = [
        Path(each).expanduser() for each in (*([folder] if isinstance(folder, str | os.PathLike) else folder), *others)
    ]
    return Store(folders[0]) if is_one and not others else Stores(folders)
