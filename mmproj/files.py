"""Writing files so that they are whole or absent, and telling when one has changed."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO


@contextmanager
def atomically(path: Path) -> Iterator[BinaryIO]:
    """The file gets its name only once all of it is on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as out:
            yield out
            out.flush()
            os.fsync(out.fileno())
        partial.replace(path)
        if os.name == "posix":  # the name, too, must outlast a power cut
            os.fsync(folder := os.open(path.parent, os.O_RDONLY))
            os.close(folder)
    finally:
        partial.unlink(missing_ok=True)


def stamp_of(path: Path) -> str | None:
    """Changes whenever the file does: unlike the time of modification, that of change cannot be set back."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def safetensors_preamble(tensors: Mapping[str, Any]) -> bytes:
    """The start of a safetensors file, for writing its data as it comes."""
    header = json.dumps(tensors).encode()
    header += b" " * (-len(header) % 8)  # aligns the data
    return len(header).to_bytes(8, "little") + header
