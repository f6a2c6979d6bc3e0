"""Writing files so that they are whole or absent, telling when one has changed, and reading JSON."""

import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

_ABANDONED_SECONDS = 3600
DEEPEST = 100


@contextmanager
def atomically(path: Path) -> Iterator[BinaryIO]:
    """The file gets its name only once all of it is on disk. It can be read back while it is being written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unnamed = _unnamed_file(path.parent)
    partial = partial_name(path, tidy=unnamed is None)
    try:
        with unnamed or partial.open("x+b") as out:
            yield out
            out.flush()
            os.fsync(out.fileno())
            if unnamed:  # Python follows the link only when it is given a folder's descriptor, which it then ignores
                os.link(f"/proc/self/fd/{out.fileno()}", partial, src_dir_fd=out.fileno())
        partial.replace(path)
        if os.name == "posix":  # the name, too, must outlast a power cut
            os.fsync(folder := os.open(path.parent, os.O_RDONLY))
            os.close(folder)
    finally:
        partial.unlink(missing_ok=True)


def _unnamed_file(folder: Path) -> BinaryIO | None:
    """Most of Linux's file systems can make a file with no name yet, of which a killed process leaves nothing."""
    with suppress(AttributeError, OSError):
        if Path("/proc/self/fd").is_dir():
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    return None


def partial_name(path: Path, tidy: bool = True) -> Path:
    """A hidden name beside `path` to draft it under. Drafts that killed processes left there long ago are removed."""
    for left in path.parent.glob(f".{'[0-9a-f]' * 32}.partial") if tidy else ():
        with suppress(OSError):
            if time.time() - max(each.stat().st_mtime for each in (left, *left.glob("*"))) > _ABANDONED_SECONDS:
                shutil.rmtree(left) if left.is_dir() else left.unlink()
    return path.with_name(f".{uuid.uuid4().hex}.partial")


def parse_json(content: bytes | str) -> Any:
    """Like `json.loads`, but what is nested too deeply for later code to walk is a ValueError too."""
    with suppress(RecursionError):
        if not _is_too_deep(parsed := json.loads(content)):
            return parsed
    raise ValueError(f"it is nested more than {DEEPEST} deep")


def _is_too_deep(value: Any) -> bool:
    """Whether lists and dicts lie within each other more deeply than any real document has them."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(DEEPEST):
        groups = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [part for group in groups for part in group if isinstance(part, dict | list)]):
            return False
    return True


def stamp_of(path: Path) -> str | None:
    """Changes whenever the file does: unlike the time of modification, that of change cannot be set back."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def size_and_time(stamp: str | None) -> str:
    """The part of a stamp that writing moves, and that a backup or a chmod does not."""
    return ":".join((stamp or "").split(":")[:2])


def safetensors_preamble(tensors: Mapping[str, Any]) -> bytes:
    """The start of a safetensors file, for writing its data as it comes."""
    header = json.dumps(tensors).encode()
    header += b" " * (-len(header) % 8)  # aligns the data
    return len(header).to_bytes(8, "little") + header
