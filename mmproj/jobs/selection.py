"""Which inputs a job takes, as what, and each key only once."""

import operator
import re
import sqlite3
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from mmproj.errors import ConfigError, MediaError
from mmproj.jobs.inputs import CHANGED, Input, repeated
from mmproj.media.image.pdf import is_pdf
from mmproj.media.kinds import OtherKind, choose_kind, named_like_media, starts_like_media
from mmproj.media.source import opened
from mmproj.plumbing.files import size_and_time
from mmproj.spec.config import Modality
from mmproj.store.keys import NAMED
from mmproj.store.shard import Entry

_ARCHIVES = re.compile(r"\.(7z|cbz|rar|tar|tar\.\w+|tgz|zip)$", re.IGNORECASE)
_ARCHIVED = "it is an archive that mmproj does not unpack; unpack it, or give its files as a tar of their own"


class Selection(NamedTuple):
    modalities: tuple[Modality, ...]
    only: Modality | None = None
    shard: tuple[int, int] = (0, 1)

    @property
    def takes_pages(self) -> bool:
        return "image" in self.modalities and self.only in (None, "image")

    def is_own(self, each: Input) -> bool:
        """Whether it is in this job's share. Its key alone decides, so ranks agree in any order of listing."""
        rank, count = self.shard
        return count == 1 or xxhash.xxh3_64_intdigest(each.key.encode()) % count == rank

    def stamp_for(self, each: Input) -> str | None:
        """The file's stamp, with how it is taken: a video that was taken for its audio is not the same input."""
        return each.stamp and each.stamp + (f":{self.only}" if self.only else "") + NAMED * each.is_named

    def is_unchanged(self, each: Input, known: Entry) -> bool:
        """Whether a store's entry is of this very file, as its stamp tells without reading it."""
        return bool(known.digest and each.stamp and known.stamp == self.stamp_for(each))

    def modality_of(self, each: Input, was_media: bool = False) -> Modality | None:
        """None to pass it over: a caption among pictures, or another kind than the one that was asked for."""
        if each.failure and not each.found:
            raise MediaError(each.failure)
        try:
            if each.modality:
                return each.modality if self.only in (None, each.modality) else None
            modality = choose_kind(each.source, (self.only,) if self.only else self.modalities)
        except OtherKind:
            if self.only or (each.found and _is_pdf(each)):
                return None
            raise
        except MediaError as error:
            if each.found and not error.__cause__ and not was_media and not _seems_media(each):
                return None
            raise MediaError(each.failure or _ARCHIVED * _holds_media(each) or error) from error.__cause__
        if each.failure:
            raise MediaError(each.failure)
        return modality


def checked_shard(shard: Any) -> tuple[int, int]:
    """From "I/N" or (I, N)."""
    with suppress(TypeError, ValueError):
        rank, count = map(int, shard.split("/")) if isinstance(shard, str) else map(operator.index, shard)
        if 0 <= rank < count:
            return rank, count
    raise ConfigError(f"a shard is I/N, with I from 0 to N - 1, as in 0/4; not {shard!r}")


def _is_pdf(each: Input) -> bool:
    with opened(each.source) as file:
        return is_pdf(file.read(16))


def _seems_media(each: Input) -> bool:
    return named_like_media(each.key) or starts_like_media(each.source) or _holds_media(each)


def _holds_media(each: Input) -> bool:
    """Whether it is an archive that is not unpacked here, and may have media in it."""
    if each.key.lower().endswith((".zip", ".cbz")):
        with suppress(MediaError, OSError, zipfile.BadZipFile), opened(each.source) as file:
            return any(map(named_like_media, zipfile.ZipFile(file).namelist()))
    return bool(_ARCHIVES.search(each.key))


def once_each(inputs: Iterable[Input]) -> Iterator[Input]:
    """A file that is named twice is taken once. Other media under a key that was used is a failure of its own."""
    repeats = Counter[str]()
    with closing(sqlite3.connect("", check_same_thread=False)) as seen:  # on disk, so that memory stays flat
        seen.execute("CREATE TABLE seen (key TEXT PRIMARY KEY, file BLOB) WITHOUT ROWID")
        for each in inputs:
            path = bytes(each.source) if isinstance(each.source, Path) else b""
            stamp = size_and_time(each.stamp) if each.modality else each.stamp  # rows may name a file hours apart
            file = path + str(stamp).encode()
            is_end = each.source is None and not each.failure
            if is_end or seen.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (each.key, file)).rowcount:
                yield each
                continue
            is_same = seen.execute("SELECT file FROM seen WHERE key = ?", (each.key,)).fetchone() == (file,)
            if each.modality and not is_same:  # rows share the key, and so cannot each have their own content
                yield Input(each.key, failure=CHANGED)
            elif not each.modality and not (path and is_same):
                repeats[each.key] += 1
                yield repeated(each.key, repeats[each.key], "the first was kept")
