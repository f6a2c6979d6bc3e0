"""A job's inputs, streamed: files, folders, lists of paths, tar shards, and pairs of key and media."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from mmproj.errors import MediaError
from mmproj.jobs.archives import DAMAGE, Archive, Member
from mmproj.media.cells import source_in
from mmproj.media.digests import HELD_BYTES, snapshot
from mmproj.media.documents import pages_if_document
from mmproj.media.image.reading import ManyPages
from mmproj.media.kinds import named_like_media
from mmproj.plumbing.files import stamp_of
from mmproj.spec.config import Modality
from mmproj.store.keys import key_text, lasting_key, page_key

ABSENT = "it is None"
CHANGED = "it changed while the job was reading it"

_LISTS = (".txt", ".lst", ".list")
_TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_SYSTEM = {"thumbs.db", "desktop.ini", "__macosx", "$recycle.bin", "system volume information", "@eadir", "lost+found"}


class Input(NamedTuple):
    key: str
    source: Any = None
    """None for an archive or folder that was read to its end, whose earlier failures can be forgotten."""
    stamp: str | None = None
    found: bool = False
    """It was found among other files and not named, so it may be passed over if it is no media."""
    failure: str | None = None
    """With `found`, it counts only if the input is media."""
    fleeting: bool = False
    """Its file is a generator's, which may write the next input over it."""
    is_named: bool = False
    """Its key is the caller's, and not its file's path."""
    modality: Modality | None = None
    """What a data set takes it as. Many of its rows may then give the same key."""
    is_alone: bool = True
    """False to cut it as the model cuts one of several in a prompt."""

    @property
    def is_tar(self) -> bool:
        return isinstance(self.source, Path) and not self.modality and self.source.name.lower().endswith(_TARS)


def listed(inputs: Any, out: Path | None = None) -> Iterator[Input]:
    """Files, whole tar shards and pairs. The folder `out` is never an input."""
    is_path = isinstance(inputs, str | os.PathLike)
    if not is_path and not isinstance(inputs, Iterable) and not hasattr(inputs, "__getitem__"):
        raise MediaError(f"the inputs must be paths, or pairs of key and media, not {type(inputs).__name__}")
    is_lazy = not is_path and type(inputs) not in (dict, list, tuple)
    first_page: tuple[Any, Input, Input] | None = None
    for each in [inputs] if is_path else inputs.items() if hasattr(inputs, "items") else inputs:
        is_pair = isinstance(each, tuple | list) and len(each) == 2
        # A caller may yield one open TIFF again and again, a page further each time. Only the next input tells
        # whether this was its first page, or a whole document, which is refused.
        if first_page:
            yield first_page[1 if is_pair and each[1] is first_page[0] else 2]
            first_page = None
        if isinstance(each, str | os.PathLike):
            path = Path(each).expanduser()
            for named in _lines(path) if path.suffix.lower() in _LISTS and path.is_file() else [path]:
                yield from _walk(named, named is not path, frozenset([out.resolve()] if out else []))
        elif is_pair:
            key = lasting_key(each[0])
            try:
                paired = _paired(key, each[1], is_lazy)
            except ManyPages as error:
                first_page = each[1], Input(key, snapshot(each[1].copy())), Input(key, failure=str(error))
                continue
            except MediaError as error:
                paired = Input(key, failure=str(error))
            yield paired
        else:
            raise MediaError(f"an input must be a path or a pair of key and media, not {type(each).__name__}")
    if first_page:
        yield first_page[2]


def _paired(key: str, media: Any, is_lazy: bool) -> Input:
    """A generator may fill the same array, image or file again, so what it yields is copied before it goes on."""
    if isinstance(media := source_in(media), str | os.PathLike):
        file = file_input(Path(os.path.expanduser(media)))  # noqa: PTH111
        return file._replace(key=key, fleeting=is_lazy, is_named=key != file.key)
    if media is None:
        return Input(key, failure=ABSENT)
    return Input(key, snapshot(media) if is_lazy else media)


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


def file_input(path: Path, found: bool = False) -> Input:
    special = os.path.exists(path) and not path.is_file()  # noqa: PTH110
    return Input(key_text(path), path, stamp_of(path), found, "it is not an ordinary file" if special else None)


def _walk(path: Path, found: bool, above: frozenset[Path]) -> Iterator[Input]:
    if not os.path.isdir(path):  # noqa: PTH112
        if not ((file := file_input(path, found)).failure and found):  # opening a pipe would hang
            yield file
    elif (real := path.resolve()) not in above:
        try:
            with os.scandir(path) as entries:
                for entry in (entry for entry in entries if not _is_system(entry.name)):
                    yield from _walk(path / entry.name, True, above | {real})
            yield Input(key_text(path))
        except OSError as error:
            yield Input(key_text(path), failure=f"it cannot be listed: {error.strerror}")


def repeated(key: str, times: int, kept: str) -> Input:
    """The failure of media whose key was used more than once."""
    return Input(f"{key} (again{f' {times}' * (times > 1)})", failure=f"its key was used more than once, and {kept}")


def unpacked(inputs: Iterable[Input]) -> Iterator[Input]:
    """With each tar shard replaced by its members, which can be read only until the archive's last has been taken."""
    for each in inputs:
        if not each.is_tar or each.failure:
            yield each
            continue
        try:
            with closing(Archive(each.source)) as archive:
                yield from _members(each, archive)
                fault = archive.fault
        except DAMAGE as error:
            fault = " ".join(str(error).split())
        yield Input(each.key, failure=fault and f"it cannot be read to its end as a tar file: {fault}")


def _members(tar: Input, archive: Archive) -> Iterator[Input]:
    for name, member in archive.members():
        if not any(map(_is_system, PurePosixPath(name).parts)):
            key = key_text(f"{tar.key}/{name}")
            if member is None:
                yield Input(key, b"", tar.stamp, True, "it is a link to something that its archive does not hold")
            else:
                doubt = archive.doubt_of(member)
                yield Input(key, member, tar.stamp, True, doubt and f"its archive is damaged: {doubt}")
            if archive.replaced[name] and (named_like_media(name) or "." not in PurePosixPath(name).name):
                for times in range(archive.replaced[name]):
                    yield repeated(key, times + 1, "the archive's last was kept")


def read_now(each: Input) -> Input:
    """With the bytes of a tar's member, or of a generator's file, before either moves on."""
    try:
        if isinstance(each.source, Member):
            return each._replace(source=each.source.read())
        if each.fleeting and each.stamp and not each.failure and each.source.stat().st_size <= HELD_BYTES:
            return each._replace(source=each.source.read_bytes())
    except MediaError as error:
        return each._replace(source=b"", failure=str(error))
    except OSError:
        pass  # decoding it will say why
    return each


def paged(each: Input) -> list[Input]:
    """An input for each page, if it is a document."""
    pages = [] if each.failure or each.modality else pages_if_document(each.source)
    return [each._replace(key=page_key(each.key, page.number), source=page, found=False) for page in pages]
