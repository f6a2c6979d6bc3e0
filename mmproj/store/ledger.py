"""A store that is open for writing: its lock, its recovery after a crash or damage, and its commits."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mmproj.errors import StoreError
from mmproj.files import stamp_of
from mmproj.store.index import INDEX, Index
from mmproj.store.manifest import MANIFEST, Manifest
from mmproj.store.shard import SHARDS, Draft, Entry, Records, Shard, run_of, shard_names

_LOCK = ".lock"


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        for partial in (*folder.glob(".*.partial"), *(folder / SHARDS).glob(".*.partial")):
            partial.unlink()
        try:
            self.index = Index(folder / INDEX, create=True)
            indexed = self.index.shards()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname not in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
                raise
            (folder / INDEX).unlink()
            self.index, indexed = Index(folder / INDEX, create=True), {}
        names = sorted({*indexed, *shard_names(folder)})
        self.run = max(map(run_of, names), default=0) + 1
        self.damaged = [name for name in names if not self._is_whole(name, indexed)]
        if self.damaged or len(indexed) < len(names):
            self._write_off()

    def _is_whole(self, name: str, indexed: dict[str, str | None]) -> bool:
        """Check a shard that has been touched since it was last checked, and adopt one that a crash left out."""
        stamp = stamp_of(self.folder / SHARDS / name)
        if stamp is None or indexed.get(name) != stamp:
            try:
                self.index.add(name, Shard(self.folder, name).verified(), stamp)
            except StoreError:
                return False
        return True

    def _write_off(self) -> None:
        """Record what the damaged shards held as failed, so that it is redone, and set them aside."""
        draft = Draft(int8=False)
        lost = {key: f"its shard {name} was damaged" for name in self.damaged for key in self.index.depending_on(name)}
        lost |= dict.fromkeys(self.index.dangling(), "the shard that held its rows is lost")
        draft.records.entries.extend(Entry(key, failure=cause) for key, cause in lost.items())
        if lost:
            self.commit(draft.write(self.folder, self.run), draft.records)
            self.run += 1
        for name in self.damaged:
            self.index.remove(name)
            if (path := self.folder / SHARDS / name).exists():
                path.replace(path.with_suffix(".damaged"))

    def commit(self, name: str, records: Records) -> None:
        self.index.add(name, records, stamp_of(self.folder / SHARDS / name))


@contextmanager
def writing(folder: Path, manifest: Manifest) -> Iterator[Ledger]:
    """Open a store for one job, making it if the folder is new or empty."""
    with ExitStack() as stack:
        try:
            _check(folder, manifest)
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / _LOCK, blocking=False))
            if not _check(folder, manifest):  # again, now that no other job can be making it
                manifest.write(folder)
            ledger = Ledger(folder)
        except Timeout as error:
            raise StoreError(f"another job is writing to {folder}; wait for it to end") from error
        except (OSError, sqlite3.Error) as error:
            raise cannot_write(folder, error) from error
        stack.callback(ledger.index.close)
        yield ledger


def _check(folder: Path, manifest: Manifest) -> bool:
    """Whether the store exists. A folder that holds anything else is refused."""
    others = folder.exists() and any(not p.name.startswith(".") and p.name != "lost+found" for p in folder.iterdir())
    if (folder / MANIFEST).exists():
        Manifest.read(folder).check_same(manifest, folder)
        return True
    if others:
        raise StoreError(f"{folder} is not empty and is not a store; give a new or empty folder")
    return False


def cannot_write(folder: Path, error: Exception) -> StoreError:
    cause = getattr(error, "strerror", None) or error
    return StoreError(f"cannot write to {folder}: {cause}. What was committed is safe; mend that and run the job again")
