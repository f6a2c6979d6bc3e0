"""The bulk job: decoding on threads, the device, and writing on a thread, each behind a bounded queue."""

import re
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path
from typing import Any, Literal

import torch

from mmproj.encoding import batcher
from mmproj.encoding.pipeline import Pipeline, check_finite
from mmproj.errors import MediaError, NonFiniteError, StoreError
from mmproj.jobs.inputs import ABSENT, CHANGED, Input, paged, read_now, unpacked
from mmproj.jobs.selection import Selection
from mmproj.media.digests import digested
from mmproj.media.kinds import kinds_of
from mmproj.media.parts import Page
from mmproj.plumbing.files import size_and_time, stamp_of
from mmproj.plumbing.threads import ahead
from mmproj.spec.config import Modality
from mmproj.store.index import Index
from mmproj.store.keys import page_key
from mmproj.store.ledger import writes_to
from mmproj.store.manifest import mark_of
from mmproj.store.shard import SHARD_BYTES, Draft, Entry, Records
from mmproj.store.survey import LOST

Outcome = Literal["encoded", "duplicate", "unchanged", "failed", "passed over"]

BATCH_TOKENS = 16_384
SHARD_ENTRIES = 4096
SHARD_SECONDS = 20.0
"""About the most work that a crash can lose, besides the batch in hand."""
_WINDOW_SECONDS = 2.0
_MOST_SURPRISES = 16
"""So many unexpected errors in a row are the device's fault, and not the items'."""


@dataclass
class JobTask(batcher.Task):
    """One input on its way through the job."""

    entry: Entry
    outcome: Outcome | None

    def fail(self, cause: str) -> None:
        self.entry, self.outcome, self.item, self.embedding = Entry(self.entry.key, failure=cause), "failed", None, None


@dataclass
class Encountered:
    """What a job came across, as far as it tells which earlier failures have lost their cause."""

    failed: set[str] = field(default_factory=set)
    """Keys that have failed, in this job or before."""
    finished: set[str] = field(default_factory=set)
    """What was read to its end, as "name/" or "name#". Keys that were repeated, as "key (again)"."""

    def outlived(self, failures: Mapping[str, str]) -> list[Entry]:
        """Entries that forget the failures of inputs that are there no more. Lost rows stay on record."""

        def is_covered(key: str) -> bool:
            folders = (key[: slash.end()] for slash in re.finditer(r"[/\\#]", key))
            return not self.finished.isdisjoint([re.sub(r"\(again \d+\)$", "(again)", key), *folders])

        return [
            Entry(key)
            for key, cause in failures.items()
            if key not in self.failed and cause != LOST and is_covered(key)
        ]


@dataclass
class Job:
    pipeline_for: Callable[[Modality, bool], Pipeline]
    selection: Selection
    folder: Path
    index: Index
    run: int
    owner: Mapping[str, Any]
    commit: Callable[[str, Records], None]
    """Called with each shard once it is on disk."""
    progress: Callable[[int], object] = int
    batch_tokens: int = BATCH_TOKENS
    counts: Counter[str] = field(default_factory=Counter)
    encountered: Encountered = field(default_factory=Encountered)

    def __post_init__(self) -> None:
        self._draft, self._drafted_at = Draft(self.owner), time.monotonic()
        self._claimed: set[str] = set()
        """The digests of media that are being encoded, and are not in the index yet."""
        self._written: set[str] = set()
        self._batcher, self._surprises = batcher.Batcher(self.batch_tokens, _WINDOW_SECONDS), 0

    def process(self, inputs: Iterable[Input]) -> None:
        """If it is interrupted, what has been encoded is still committed."""
        writes: deque[Future[None]] = deque()
        with ThreadPoolExecutor(1, thread_name_prefix="mmproj-writer") as writer:
            try:
                for window in self._batcher.run(map(self._claim, ahead(self._decode, self._to_do(inputs)))):
                    for task in window:
                        self._settle(task)
                    writes.append(writer.submit(self._write, window))
                    while writes and (len(writes) > 2 or writes[0].done()):
                        writes.popleft().result()
            finally:
                for write in (*writes, writer.submit(self._flush)):
                    write.result()

    def _to_do(self, inputs: Iterable[Input]) -> Iterator[tuple[Input, Entry] | JobTask]:
        for each in unpacked(inputs):
            known = self._known(each.key)
            if self.index.entry(again := f"{each.key} (again)"):
                self.encountered.finished.add(again)
            if each.source is None and not each.failure:
                self.encountered.finished.update(each.key + separator for separator in "/\\#")
                if known.failure or known.stamp:  # it could not be read before, or was a file of media
                    yield JobTask(Entry(each.key), None)
            elif not self.selection.is_own(each):
                self.encountered.failed.update(self._page_keys(each.key))
            elif self.selection.is_unchanged(each, known):
                yield JobTask(known, "unchanged")
            else:
                yield from self._by_page(read_now(each), known)

    def _known(self, key: str) -> Entry:
        known = self.index.entry(key) or Entry(key)
        if known.failure:
            self.encountered.failed.add(key)
        return known

    def _by_page(self, each: Input, known: Entry) -> Iterator[tuple[Input, Entry] | JobTask]:
        """A document is replaced by its pages. Those that it has lost since the last job are forgotten."""
        if not self.selection.takes_pages:
            self.encountered.failed.update(self._page_keys(each.key))
            yield each, known
            return
        if not (pages := paged(each)):
            yield each, known
        elif any(known[1:]):
            yield JobTask(Entry(each.key), None)
        for page in pages:
            yield (
                JobTask(had, "unchanged")
                if self.selection.is_unchanged(page, had := self._known(page.key))
                else (page, had)
            )
        for key in self._page_keys(each.key, first=len(pages) + 1):
            if pages or _was_rewritten(each, self._known(key)):
                yield JobTask(Entry(key), None)

    def _page_keys(self, key: str, first: int = 1) -> Iterator[str]:
        """Those that the store knows of a document."""
        return takewhile(self.index.entry, (page_key(key, number) for number in count(first)))

    def _decode(self, to_do: tuple[Input, Entry] | JobTask) -> JobTask:
        if isinstance(to_do, JobTask):
            return to_do
        each, known = to_do
        task = JobTask(Entry(each.key), "passed over")
        try:
            if (modality := self.selection.modality_of(each, was_media=any(known[1:]))) is not None:
                digest, source = digested(each.source, modality)
                digest = f"{modality[0]}{digest[:32]}{'' if each.is_alone else '+'}"
                task = JobTask(Entry(each.key, digest, self.selection.stamp_for(each)), "duplicate")
                if not self._is_known(str(task.entry.digest)):
                    task.pipeline = self.pipeline_for(modality, each.is_alone)
                    task.item = task.pipeline.decode(source)
                file = each.source.document.source if isinstance(each.source, Page) else each.source
                if isinstance(file, Path) and each.stamp and stamp_of(file) != each.stamp:
                    raise MediaError(CHANGED)
            elif known.digest and _has_changed(each, known):
                raise MediaError(f"it has changed, and this job takes only {self.selection.only}")
        except MediaError as error:
            if known.digest and _is_only_out_of_reach(each, known, error):
                return JobTask(known, "unchanged")
            task.fail(str(error))
        except Exception as error:  # whatever one file does to a decoder, the job goes on
            task.fail(f"decoding it raised {error!r}")
        return task

    def _is_known(self, digest: str) -> bool:
        return digest in self._claimed or self.index.location(digest) is not None

    def _claim(self, task: JobTask) -> JobTask:
        if task.item and self._is_known(str(task.entry.digest)):  # its twin was decoded at the same time
            task.item = None
        elif task.item:
            self._claimed.add(str(task.entry.digest))
        return task

    def _settle(self, task: JobTask) -> None:
        """Take note of what the batcher made of a task."""
        if task.embedding is not None:
            task.outcome, self._surprises = "encoded", 0
        elif (error := task.error) is not None:
            self._surprises += not isinstance(error, MediaError)
            if self._surprises >= _MOST_SURPRISES:
                raise error
            self._claimed.discard(str(task.entry.digest))
            task.fail(str(error) if isinstance(error, MediaError) else f"encoding it raised {error!r}")

    def _write(self, window: list[JobTask]) -> None:
        for task in window:
            self._record(task)
            if task.outcome:
                self.counts[task.outcome] += 1
                self.progress(1)
            if self._draft.nbytes >= SHARD_BYTES or len(self._draft.records.entries) >= SHARD_ENTRIES:
                self._flush()
        if time.monotonic() - self._drafted_at >= SHARD_SECONDS:
            self._flush()

    def _record(self, task: JobTask) -> None:
        digest = str(task.entry.digest)
        if task.embedding is not None:
            try:
                embedding = task.embedding.map(torch.Tensor.cpu)
                check_finite(embedding.levels, task.entry.key)
                self._draft.add(digest, embedding)
                self._written.add(digest)
                self.counts["tokens"] += len(embedding)
            except NonFiniteError as error:
                self._claimed.discard(digest)
                task.fail(str(error).removeprefix(f"{task.entry.key}: "))
        elif task.outcome == "duplicate" and digest not in self._written and not self.index.location(digest):
            task.fail("another input with the same content failed")
        if task.entry.failure:
            self.encountered.failed.add(task.entry.key)
        if task.outcome in ("unchanged", "passed over"):
            return
        known = self.index.entry(task.entry.key)
        if task.outcome == "duplicate" and known and known.digest == digest:
            task.outcome = "unchanged"
        if known != task.entry:
            self._draft.records.entries.append(task.entry)
        if known and known.digest not in (None, task.entry.digest):
            self._draft.records.replaced.append(mark_of(known.key))

    def _flush(self) -> None:
        draft, self._draft, self._drafted_at = self._draft, Draft(self.owner), time.monotonic()
        try:
            with writes_to(self.folder):
                if draft.records.entries or draft.records.locations:
                    self.commit(draft.write(self.folder, self.run), draft.records)
        except StoreError:
            self._written.clear()
            raise
        indexed = {digest for digest in self._written if self.index.location(digest)}
        self._written -= indexed
        self._claimed -= indexed


def _has_changed(each: Input, known: Entry) -> bool:
    if each.stamp and str(known.stamp).startswith(each.stamp):
        return False
    return digested(each.source, kinds_of(each.source)[0])[0][:32] != str(known.digest)[1:]


def _is_only_out_of_reach(each: Input, known: Entry, error: MediaError) -> bool:
    """A file that is gone, or that may not be read but has its old size and time, is no reason to drop its rows."""
    if each.failure and each.found and each.source:  # its archive is in doubt, but the bytes may be those that we know
        return digested(each.source, "image")[0][:32] == str(known.digest)[1:]
    if not isinstance(each.source, Path):
        return each.failure == ABSENT
    return stamp_of(each.source) is None or (isinstance(error.__cause__, OSError) and not _was_rewritten(each, known))


def _was_rewritten(each: Input, known: Entry) -> bool:
    """Whether a file is there, with another size or time than it had. Media in memory always may have changed."""
    if each.stamp is None:
        return not isinstance(each.source, Path | None)
    return size_and_time(each.stamp) != size_and_time(known.stamp)
