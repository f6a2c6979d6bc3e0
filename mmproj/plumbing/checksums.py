"""A checksum inside each safetensors file that mmproj writes, since the format has none and zeros load as weights."""

import mmap
import re
from pathlib import Path
from typing import BinaryIO

import xxhash

_KEY = "mmproj_xxh3"
BLANK = {_KEY: "0" * 16}
"""The metadata to write a file with. `add_checksum` then fills it in."""

_FIELD = re.compile(rf'"{_KEY}": ?"(.{{16}})"'.encode(), re.DOTALL)


def _checksum(content: bytes | bytearray | mmap.mmap) -> tuple[slice, bytes] | None:
    """Where the field lies, and the checksum of all the other bytes. None if there is no such field."""
    if (field := _FIELD.search(content[: 8 + int.from_bytes(content[:8], "little")])) is None:
        return None
    with memoryview(content) as view:
        digest = xxhash.xxh3_64(view[: field.start(1)])
        digest.update(view[field.end(1) :])
    return slice(*field.span(1)), digest.hexdigest().encode()


def fill_in(content: bytearray | mmap.mmap) -> None:
    """Put the checksum into the content of a file that was written with BLANK."""
    found = _checksum(content)
    assert found is not None
    content[found[0]] = found[1]


def is_intact(content: bytes | mmap.mmap) -> bool | None:
    """None for a file that has no checksum."""
    return content[found[0]] == found[1] if (found := _checksum(content)) else None


def add_checksum(file: BinaryIO) -> None:
    """The file is open for reading and writing."""
    file.flush()
    with mmap.mmap(file.fileno(), 0) as content:
        fill_in(content)
        content.flush()


def matches_checksum(path: Path) -> bool | None:
    """None for a file that has none."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return is_intact(content)
