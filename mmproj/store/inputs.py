"""A job's inputs, streamed: files, folders, lists of paths, tar shards, and pairs of key and media."""

import json
import os
import sys
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self

from mmproj.errors import MediaError
from mmproj.files import stamp_of
from mmproj.store.reader import key_text

_LISTS = (".txt", ".lst", ".list")
_TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_SYSTEM = {"thumbs.db", "desktop.ini", "__macosx", "$recycle.bin", "system volume information", "@eadir", "lost+found"}


class Input(NamedTuple):
    key: str
    source: Any = None
    """None for an archive or folder that was read to its end, whose earlier failure can be forgotten."""
    stamp: str | None = None
    found: bool = False
    """It was found among other files and not named, so it may be passed over if it is no media."""
    failure: str | None = None

    @property
    def is_tar(self) -> bool:
        return isinstance(self.source, Path) and self.source.name.lower().endswith(_TARS)


def listed(inputs: Any, out: Path | None = None) -> Iterator[Input]:
    """Files, whole tar shards and pairs. The folder `out` is never an input."""
    for each in (
        [inputs] if isinstance(inputs, str | os.PathLike) else inputs.items() if hasattr(inputs, "items") else inputs
    ):
        if isinstance(each, str | os.PathLike):
            path = Path(each).expanduser()
            for named in _lines(path) if path.suffix.lower() in _LISTS and path.is_file() else [path]:
                yield from _walk(named, named is not path, frozenset([out.resolve()] if out else []))
        elif isinstance(each, tuple | list) and len(each) == 2:
            key, media = key_text(each[0]), each[1]
            if isinstance(media, dict) and {"bytes", "path"} <= media.keys():  # a data set's undecoded file
                media = media["bytes"] or media["path"]
            if isinstance(media, str | os.PathLike):
                yield _file(Path(media).expanduser(), found=False)._replace(key=key)
            else:
                yield Input(key, media, failure="it is None" if media is None else None)
        else:
            raise MediaError(f"an input must be a path or a pair of key and media, not {type(each).__name__}")


def _lines(listing: Path) -> Iterator[Path]:
    """Paths are from the working folder, or else from the list's own. Windows quotes them and uses backslashes."""
    with listing.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with listing.open(encoding=encoding, errors="surrogateescape") as lines:
        for line in (_as_file_name(line.rstrip("\n")) for line in lines if line.strip()):
            tidied = line.strip().strip("\"'")
            spellings = [Path(os.path.expanduser(text)) for text in (line, tidied, tidied.replace("\\", "/"))]  # noqa: PTH111
            places = (folder / path for folder in (Path(), listing.parent) for path in spellings)
            path = next(filter(os.path.exists, places), spellings[1])
            if not _is_system(path.name):
                yield path


def _as_file_name(text: str) -> str:
    """Names on disk are UTF-8 even where the locale is not."""
    return text.encode(errors="surrogateescape").decode(sys.getfilesystemencoding(), "surrogateescape")


def _is_system(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM


def _file(path: Path, found: bool) -> Input:
    special = os.path.exists(path) and not path.is_file()  # noqa: PTH110
    return Input(key_text(path), path, stamp_of(path), found, "it is not an ordinary file" if special else None)


def _walk(path: Path, found: bool, above: frozenset[Path]) -> Iterator[Input]:
    if not os.path.isdir(path):  # noqa: PTH112
        if not ((file := _file(path, found)).failure and found):  # opening a pipe would hang
            yield file
    elif (real := path.resolve()) not in above:
        try:
            with os.scandir(path) as entries:
                for entry in (entry for entry in entries if not _is_system(entry.name)):
                    yield from _walk(path / entry.name, True, above | {real})
            yield Input(key_text(path))
        except OSError as error:
            yield Input(key_text(path), failure=f"it cannot be listed: {error.strerror}")


def unpacked(inputs: Iterable[Input]) -> Iterator[Input]:
    """With each tar shard replaced by its members, whose sources are open only until the next one is asked for."""
    for each in inputs:
        if not each.is_tar or each.failure:
            yield each
            continue
        try:
            with tarfile.open(each.source, tarinfo=_StrictInfo, encoding="utf-8") as archive:
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]
                    name = PurePosixPath(member.name)
                    if member.isfile() and not any(map(_is_system, name.parts)):
                        yield Input(key_text(f"{each.key}/{name}"), Member(archive, member), each.stamp, found=True)
            yield Input(each.key)
        except TAR_DAMAGE as error:
            yield Input(each.key, failure=f"it cannot be read to its end as a tar file: {' '.join(str(error).split())}")


TAR_DAMAGE = (EOFError, OSError, tarfile.TarError, zlib.error)


class _StrictInfo(tarfile.TarInfo):
    """tarfile takes a cut or damaged header for the archive's end, which would lose the rest in silence."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from error


class Member(NamedTuple):
    archive: tarfile.TarFile
    info: tarfile.TarInfo


def read_now(each: Input) -> Input:
    """A tar's member as bytes, before the archive moves on."""
    if not isinstance(each.source, Member):
        return each
    try:
        file = each.source.archive.extractfile(each.source.info)
        return each._replace(source=file.read() if file else b"")
    except TAR_DAMAGE as error:
        return each._replace(failure=f"truncated or damaged in its archive ({error})")
