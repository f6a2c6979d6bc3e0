"""Which inputs a job takes, as what, and each key only once."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from mmproj.config import Modality
from mmproj.errors import MediaError
from mmproj.media.kinds import OtherKind, choose_kind, named_like_media
from mmproj.store.inputs import Input


class Selection(NamedTuple):
    modalities: tuple[Modality, ...]
    only: Modality | None = None

    @property
    def mark(self) -> str:
        """Goes into a file's stamp, since a video that was taken for its sound is not the same input."""
        return f":{self.only}" if self.only else ""

    def modality_of(self, each: Input) -> Modality | None:
        """None to pass it over: a caption among pictures, or another kind than the one that was asked for."""
        if each.failure:
            raise MediaError(each.failure)
        try:
            return choose_kind(each.source, (self.only,) if self.only else self.modalities)
        except OtherKind:
            if self.only:
                return None
            raise
        except MediaError as error:
            if each.found and not named_like_media(each.key) and not error.__cause__:
                return None
            raise


def once_each(inputs: Iterable[Input]) -> Iterator[Input]:
    """A file that is named twice is taken once. Other media under a key that was used is a failure of its own."""
    with closing(sqlite3.connect("", check_same_thread=False)) as seen:  # on disk, so that memory stays flat
        seen.execute("CREATE TABLE seen (key TEXT PRIMARY KEY, path BLOB) WITHOUT ROWID")
        for each in inputs:
            path = bytes(each.source) if isinstance(each.source, Path) else None
            if (
                each.source is None
                or seen.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (each.key, path)).rowcount
            ):
                yield each
            elif path is None or seen.execute("SELECT path FROM seen WHERE key = ?", (each.key,)).fetchone() != (path,):
                yield Input(
                    f"{each.key} (again)", failure="its key was already used in this job, and the first was kept"
                )
