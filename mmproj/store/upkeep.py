"""Taking keys out of a store, and giving their space back. Each step is a commit, so a kill loses nothing."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mmproj.errors import StoreError
from mmproj.store.index import Index
from mmproj.store.keys import NAMED, is_gone
from mmproj.store.ledger import Ledger, writes_to, writing
from mmproj.store.manifest import Manifest
from mmproj.store.shard import SHARD_BYTES, SHARDS, Draft, Entry, Shard


@contextmanager
def editing(folder: Path) -> Iterator[Ledger]:
    """Open for writing a store that exists."""
    manifest = Manifest.read(folder)
    with writing(folder, lambda _, found: found or manifest) as ledger, writes_to(folder):
        yield ledger


def forget(ledger: Ledger, keys: Iterable[str]) -> None:
    ledger.record([Entry(key) for key in dict.fromkeys(keys)])


def without_files(index: Index) -> list[str]:
    """The keys whose files are gone. If all are, the working folder is wrong or a disk is not mounted."""
    gone, counts = list[str](), {True: [0, 0], False: [0, 0]}
    for key, stamp in index.stamps():
        if not stamp.endswith(NAMED):
            gone += [key] * (missing := is_gone(key))
            counts[Path(key).is_absolute()][missing] += 1
    for is_absolute, (present, absent) in counts.items():
        if absent and not present:
            example = next(key for key in gone if Path(key).is_absolute() == is_absolute)
            doubt = "is their disk mounted" if is_absolute else "is this the folder that the job ran in"
            raise StoreError(f"none of the files is there, such as {example}: {doubt}? If so, remove the keys by name")
    return gone


def reclaim(ledger: Ledger) -> int:
    """Write again each shard that holds rows of no key, without those. Returns the bytes that this frees."""
    before, in_use = _size(ledger), ledger.index.in_use()
    draft, emptied = Draft(ledger.manifest.owner), list[str]()
    for name in list(ledger.manifest.shards):
        shard = Shard(ledger.folder, name)
        locations = shard.records().locations
        if len(kept := {each.id: each for each in locations if each.id in in_use[name]}) == len(locations):
            continue
        for location in kept.values():
            draft.add_stored(location, shard.stored(location))
        draft.records.entries.extend(ledger.index.entries_in(name))
        draft.records.replaced.extend(ledger.manifest.shards[name])
        emptied.append(name)
        if draft.nbytes >= SHARD_BYTES:
            _replace(ledger, emptied, draft)
            draft, emptied = Draft(ledger.manifest.owner), []
    _replace(ledger, emptied, draft)
    return before - _size(ledger)


def _replace(ledger: Ledger, names: list[str], draft: Draft) -> None:
    if names:
        ledger.commit_alone(draft)
        ledger.retire(names)


def _size(ledger: Ledger) -> int:
    return sum((ledger.folder / SHARDS / name).stat().st_size for name in ledger.manifest.shards)
