"""Which inputs a job takes, as what, and each key only once."""

import re
import sqlite3
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from mmproj.errors import MediaError
from mmproj.jobs.inputs import Input, repeated
from mmproj.media.kinds import OtherKind, choose_kind, named_like_media, starts_like_media
from mmproj.media.source import opened
from mmproj.spec.config import Modality

_ARCHIVES = re.compile(r"\.(7z|cbz|rar|tar|tar\.\w+|tgz|zip)$", re.IGNORECASE)
_ARCHIVED = "it is an archive that mmproj does not unpack; unpack it, or give its files as a tar of their own"


class Selection(NamedTuple):
    modalities: tuple[Modality, ...]
    only: Modality | None = None

    @property
    def mark(self) -> str:
        """Goes into a file's stamp, since a video that was taken for its sound is not the same input."""
        return f":{self.only}" if self.only else ""

    def modality_of(self, each: Input, was_media: bool = False) -> Modality | None:
        """None to pass it over: a caption among pictures, or another kind than the one that was asked for."""
        if each.failure and not each.found:
            raise MediaError(each.failure)
        try:
            modality = choose_kind(each.source, (self.only,) if self.only else self.modalities)
        except OtherKind:
            if self.only:
                return None
            raise
        except MediaError as error:
            if each.found and not error.__cause__ and not was_media and not _seems_media(each):
                return None
            raise MediaError(each.failure or _ARCHIVED * _holds_media(each) or error) from error.__cause__
        if each.failure:
            raise MediaError(each.failure)
        return modality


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
            file = bytes(each.source) + str(each.stamp).encode() if isinstance(each.source, Path) else None
            is_end = each.source is None and not each.failure
            if is_end or seen.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (each.key, file)).rowcount:
                yield each
            elif file is None or seen.execute("SELECT file FROM seen WHERE key = ?", (each.key,)).fetchone() != (file,):
                repeats[each.key] += 1
                yield repeated(each.key, repeats[each.key], "the first was kept")
