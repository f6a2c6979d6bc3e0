"""A store that is open for writing: its lock, its recovery after a crash or damage, and its commits."""

import sqlite3
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mmproj.errors import StoreError
from mmproj.plumbing.files import stamp_of
from mmproj.store.index import INDEX, Index, checksum_of
from mmproj.store.manifest import MANIFEST, VERSION, Manifest, NoManifest, mark_of
from mmproj.store.shard import SHARDS, Damaged, Draft, Entry, Records, Shard, run_of, shard_names
from mmproj.store.survey import LOST, check_own, is_current, losses

_LOCK = ".lock"


class Ledger:
    """A shard goes to disk, then into the index, then into the manifest. A crash between those is made good here."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        for partial in (*folder.glob(".*.partial"), *(folder / SHARDS).glob(".*.partial")):
            partial.unlink()
        self.index = self._opened_index()
        self._delete_retired()
        indexed = self.index.shards()
        names = sorted({*manifest.shards, *indexed, *shard_names(folder)})
        self.run = max(map(run_of, names), default=0) + 1
        listed = dict(manifest.shards)
        self.damaged = [name for name in names if not self._is_whole(name, indexed, listed)]
        self._update(shards=listed, id=manifest.id or uuid.uuid4().hex, version=VERSION)
        # A shard that cannot be read at all may have replaced entries of the others. Mending it first withdraws
        # those, so that mending the others does not copy them as if they were current.
        for name in sorted(self.damaged, key=self.index.shards().__contains__):
            self._mend(name)
        if self.damaged or len(indexed) < len(names):
            self.record(losses(self.index, self.manifest, ()))

    def _opened_index(self) -> Index:
        index = Index(self.folder / INDEX)
        has_checksum = self.manifest.index is not None
        if not (is_current(index, self.manifest, self.folder) if has_checksum else index.is_sound()):
            self._update(index=None)
            index.close()
            for name in (INDEX, f"{INDEX}-journal"):
                (self.folder / name).unlink(missing_ok=True)
        index.close()
        return Index(self.folder / INDEX, create=True)

    def _is_whole(self, name: str, indexed: dict[str, str | None], listed: dict[str, list[int]]) -> bool:
        """Check a shard that has been touched since it was last checked, and adopt one that a crash left out."""
        shard, stamp = Shard(self.folder, name), stamp_of(self.folder / SHARDS / name)
        is_untouched = stamp is not None and indexed.get(name) == stamp
        try:
            if not is_untouched or name not in listed:
                check_own(name, records := shard.records(), self.manifest)
                listed[name] = records.replaced
                self._update(index=None)
                self.index.add(name, records, shard.places, None)
                if not is_untouched:
                    shard.verified()
                self.index.mark(name, stamp)
        except Damaged:
            return False
        except StoreError:
            if name not in indexed:  # what it holds is unknown, so no job can go on without it
                raise
            listed.setdefault(name, [])
        return True

    def _mend(self, name: str) -> None:
        """Move all that is whole in a damaged shard to a new one, record the rest as failed, and set it aside."""
        shard, draft, gone = Shard(self.folder, name, self.index.places(name)), Draft(self.manifest.owner), set()
        for location in self.index.locations_in(name):
            try:
                draft.add_stored(location, shard.stored(location))
            except Damaged:
                gone.add(location.id)
        # This shard hid some keys' older rows. The new shard repeats those keys' entries, so that they stay hidden.
        marks = set(self.manifest.shards.get(name, []))
        entries = {
            each.key: each for each in [*self.index.depending_on(name), *(e for e, _ in self.index.marked(marks))]
        }
        entries |= {key: Entry(key, failure=LOST) for key, each in entries.items() if each.digest in gone}
        if name not in self.index.shards():
            entries |= {each.key: each for each in losses(self.index, self.manifest, [name])}
        draft.records.entries.extend(entries.values())
        draft.records.replaced.extend(marks | {mark_of(key) for key, each in entries.items() if each.failure == LOST})
        self.commit_alone(draft)
        if (path := self.folder / SHARDS / name).exists():
            path.replace(path.with_suffix(".damaged"))
        self._update(
            shards={other: marks for other, marks in self.manifest.shards.items() if other != name}, index=None
        )
        self.index.remove(name)

    def record(self, entries: list[Entry]) -> None:
        """Commit entries that bring no rows."""
        (draft := Draft(self.manifest.owner)).records.entries.extend(entries)
        had = filter(None, map(self.index.entry, (each.key for each in entries if not each.digest)))
        draft.records.replaced.extend(mark_of(each.key) for each in had if each.digest)
        self.commit_alone(draft)

    def commit_alone(self, draft: Draft) -> None:
        """Whatever is written next belongs to a later run, and so replaces these entries."""
        if draft.records.entries or draft.records.locations:
            self.commit(draft.write(self.folder, self.run), draft.records)
            self.run += 1

    def commit(self, name: str, records: Records) -> None:
        self._update(index=None)
        self.index.add(name, records, Shard(self.folder, name).places, stamp_of(self.folder / SHARDS / name))
        self._update(shards={**self.manifest.shards, name: records.replaced})

    def retire(self, names: Sequence[str]) -> None:
        """Delete shards whose rows and entries are no longer needed, or have been committed again."""
        kept = {name: marks for name, marks in self.manifest.shards.items() if name not in names}
        self._update(shards=kept, retired=tuple(names), index=None)
        self._delete_retired()

    def _delete_retired(self) -> None:
        for name in self.manifest.retired:
            self.index.remove(name)
            (self.folder / SHARDS / name).unlink(missing_ok=True)
        self._update(retired=())

    def record_checksum(self) -> None:
        """With the index's checksum, readers can trust it without reading the shards."""
        if self.manifest.index is None:
            self._update(index=checksum_of(self.index.path))

    def _update(self, **changes: Any) -> None:
        if (manifest := replace(self.manifest, **changes)) != self.manifest:
            if manifest.version == VERSION:
                manifest.write(self.folder)
            self.manifest = manifest


@contextmanager
def writing(folder: Path, manifest_for: Callable[[Path, Manifest | None], Manifest]) -> Iterator[Ledger]:
    """Open a store for one job, making it if the folder is new or empty.

    `manifest_for` is given the folder and any manifest that it has, and returns the one to go on with, or refuses.
    """
    with ExitStack() as stack:
        with writes_to(folder):
            check_is_store_or_empty(folder)
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder))
            found, is_written = _found(folder)  # again, now that no other job can be making it
            manifest = manifest_for(folder, found)
            if manifest.version == VERSION and not (is_written and manifest == found):
                manifest.write(folder)
            stack.callback((ledger := Ledger(folder, manifest)).index.close)
            if found and manifest.fingerprint != found.fingerprint and not ledger.index.modalities():
                # A store of nothing but failures may change its model. The old model's failures are then forgotten.
                ledger.record(list(map(Entry, ledger.index.failures())))
        yield ledger
        with writes_to(folder):
            ledger.record_checksum()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One job at a time changes a store."""
    try:
        lock = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout as error:
        way_out = "wait for it to end, or give each job a store of its own and merge them"
        raise StoreError(f"another job is writing to {folder}; {way_out}") from error
    with lock:
        yield


def check_is_store_or_empty(folder: Path) -> None:
    """Before anything is put into it, a lock included."""
    _found(folder)


def _found(folder: Path) -> tuple[Manifest | None, bool]:
    """The store's manifest, and whether it was there to be read. A folder that holds anything else is refused."""
    if not folder.exists() or all(path.name.startswith(".") or path.name == "lost+found" for path in folder.iterdir()):
        return None, False
    try:
        return Manifest.read(folder), True
    except NoManifest as error:
        if (restored := _restored(folder)) is not None:
            return restored, False
        if (folder / MANIFEST).exists():
            raise
        raise StoreError(f"{folder} is not empty and is not a store; give a new or empty folder") from error


def _restored(folder: Path) -> Manifest | None:
    """A manifest from what the shards say of their store."""
    owners: dict[str, Any] = {}
    for name in shard_names(folder):
        with suppress(Damaged):
            owners[name] = Shard(folder, name).records().owner
    merged = {id for owner in owners.values() if owner for id in owner.get("merged", ())}
    if not (ids := Counter(owner["id"] for owner in owners.values() if owner and owner["id"] not in merged)):
        return None
    latest = [owner for owner in owners.values() if owner and owner["id"] == ids.most_common(1)[0][0]][-1]
    return Manifest(**latest, shards={name: [] for name, owner in owners.items() if owner is None})


@contextmanager
def writes_to(folder: Path) -> Iterator[None]:
    """Say what a full disk, or the like, means for a store."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", None) or error
        advice = "What was committed is safe; mend that and run the job again"
        raise StoreError(f"cannot write to {folder}: {cause}. {advice}") from error
