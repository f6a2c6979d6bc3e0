"""How keys are spelt."""

import os
import re
from pathlib import Path

from torch import Tensor

from mmproj.errors import MediaError

Key = str | int | os.PathLike[str]

NAMED = ":named"
"""Ends the stamp of a file whose key is a name that the caller gave it, and not its path."""
_PART = re.compile(r"(#(page=\d+|image|audio|video|among-several))+$")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>")


def key_text(key: Key) -> str:
    """A file name that is not valid Unicode is written with escapes. A DataLoader gives numbers as tensors."""
    if isinstance(key, Tensor) and not key.ndim:
        return str(key.item())
    text = os.fsencode(key).decode(errors="surrogateescape") if isinstance(key, os.PathLike) else str(key)
    return text.encode(errors="backslashreplace").decode()


def lasting_key(key: Key) -> str:
    """The text of a caller's key, by which it must be found again in another process."""
    if not isinstance(key, str | os.PathLike) and _ADDRESS.search(str(key)):
        raise MediaError(f"a pair is a key and then its media, and a key is text or a number, not {type(key).__name__}")
    return key_text(key)


def page_key(key: str, number: int) -> str:
    """As a link to a page of a PDF is written."""
    return f"{key}#page={number}"


def is_gone(key: str) -> bool:
    """Whether the file that a key came from is known not to exist. That of a tar's member is the tar."""
    if "\\udc" in key:  # its name was not valid Unicode
        return False
    return all(_is_missing(Path(path)) for path in {key, _PART.sub("", key)})


def _is_missing(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError) and not any(each.is_file() for each in path.parents)
    return False
