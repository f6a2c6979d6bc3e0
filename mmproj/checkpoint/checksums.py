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


def _checksum(file: BinaryIO) -> tuple[int, bytes, bytes] | None:
    """Where the field lies, what it holds, and the checksum of all the other bytes. None if there is no such field."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content, memoryview(content) as view:
        if (field := _FIELD.search(content[: 8 + int.from_bytes(content[:8], "little")])) is None:
            return None
        digest = xxhash.xxh3_64(view[: field.start(1)])
        digest.update(view[field.end(1) :])
        return field.start(1), field[1], digest.hexdigest().encode()


def add_checksum(file: BinaryIO) -> None:
    """The file is open for reading and writing."""
    file.flush()
    found = _checksum(file)
    assert found is not None
    file.seek(found[0])
    file.write(found[2])


def matches_checksum(path: Path) -> bool | None:
    """None for a file that has none."""
    with path.open("rb") as file:
        found = _checksum(file)
    return None if found is None else found[1] == found[2]
