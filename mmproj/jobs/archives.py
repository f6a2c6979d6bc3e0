"""A tar file's members. It has no checksums of its own, so all of it is looked over before any member is trusted."""

import lzma
import posixpath
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from mmproj.errors import MediaError

DAMAGE = (EOFError, OSError, lzma.LZMAError, tarfile.TarError, zlib.error)

_END = 2 * tarfile.BLOCKSIZE
"""The zeros that end an archive, before it is padded to whole records."""
_MOST_LINKS = 40


class _Header(tarfile.TarInfo):
    """tarfile passes over a damaged header in silence. This notes it on the archive."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            archive.met_damage = archive.met_damage or type(error).__name__ not in (
                "EOFHeaderError",
                "EmptyHeaderError",
            )
            raise


class _Tar(tarfile.TarFile):
    tarinfo, ignore_zeros, met_damage = _Header, True, False


class Member(NamedTuple):
    """Where a file's bytes lie, in far less memory than a TarInfo takes."""

    archive: Any
    offset: int
    size: int
    sparse: Any = None

    def read(self) -> bytes:
        info = tarfile.TarInfo()
        info.offset_data, info.size, info.sparse = self.offset, self.size, self.sparse
        try:
            return self.archive.extractfile(info).read()
        except DAMAGE as error:
            raise MediaError(f"truncated or damaged in its archive ({error})") from error


class Archive:
    """Tars that were joined end to end are read as one."""

    def __init__(self, path: Path) -> None:
        self._tar = _Tar.open(path, encoding="utf-8")
        self._files: dict[str, Member] = {}
        self._links: dict[str, str] = {}
        self._doubts: dict[int, str] = {}
        self.replaced = Counter[str]()
        """How often each name was used again. As in unpacking, the last stands."""
        self.fault: str | None = None
        try:
            self._scan()
        except DAMAGE as error:
            self.fault = " ".join(str(error).split())
            is_cut = isinstance(error, EOFError) or self.fault == "unexpected end of data"
            # A compressed stream's checksum comes last, and does not say where the damage lies.
            self._doubt(list(self._files)[-1:] if is_cut else list(self._files), self.fault)

    def _scan(self) -> None:
        start, end, last = 0, 0, list[str]()
        while info := self._tar.next():
            self._tar.members.clear()  # type: ignore[attr-defined]
            if info.offset > end and self._is_an_end(start, end, info.offset, last):
                start = info.offset
            end, name, last = self._tar.offset, posixpath.normpath(info.name), []
            target = posixpath.normpath(posixpath.join(posixpath.dirname(name) * info.issym(), info.linkname))
            if info.isfile() or ((info.islnk() or info.issym()) and target != name):
                self.replaced.update([name] * (self._files.pop(name, None) is not None or name in self._links))
                self._links.pop(name, None)
                if info.isfile():
                    self._files[name], last = Member(self._tar, info.offset_data, info.size, info.sparse), [name]
                elif info.islnk() and target in self._files:  # a hard link keeps these bytes if the name is reused
                    self._files[name] = self._files[target]
                else:
                    self._links[name] = target
        self._is_an_end(start, end, self._tar.fileobj.tell(), last)

    def _is_an_end(self, start: int, end: int, resumes: int, last: list[str]) -> bool:
        """Between members may lie an archive's end and its padding. Any more zeros have taken the place of data."""
        records = (
            [tarfile.RECORDSIZE] if (resumes - start) % tarfile.RECORDSIZE == 0 else [1 << n for n in range(9, 23)]
        )
        is_end = any((resumes - start) % size == 0 and _END <= resumes - end < _END + size for size in records)
        if is_end and not self._tar.met_damage:
            return True
        self._tar.met_damage, self.fault = False, f"it is zeroed, damaged or cut short at byte {end}"
        self._doubt(last, self.fault)
        return False

    def _doubt(self, names: list[str], cause: str) -> None:
        self._doubts |= dict.fromkeys((self._files[name].offset for name in names), cause)

    def members(self) -> Iterator[tuple[str, Member | None]]:
        """In the order of their bytes, so that a compressed stream is read once. None for a link that leads nowhere."""
        found: dict[str, Member | None] = dict(self._files)
        for name in self._links:
            target = name
            for _ in range(_MOST_LINKS):
                target = self._links.get(target, target)
            found[name] = self._files.get(target)
        return iter(sorted(found.items(), key=lambda pair: pair[1].offset if pair[1] else 0))

    def doubt_of(self, member: Member) -> str | None:
        """Why its bytes may not be those that were packed."""
        return self._doubts.get(member.offset)

    def close(self) -> None:
        self._tar.close()
