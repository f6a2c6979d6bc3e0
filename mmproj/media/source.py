"""What all media share: opening a source, and naming it in errors."""

import inspect
import io
import os
import tarfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from mmproj.errors import MediaError
from mmproj.media.parts import Page, TimeRange

File = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]

_locks = [threading.RLock() for _ in range(61)]


def lock_for(source: object) -> threading.RLock:
    """An open file or a lazy image has one read position, and a list may name it twice. A tar's members share one."""
    owner = source.raw.fileobj if isinstance(source, tarfile.ExFileObject) else source  # type: ignore[attr-defined]
    return _locks[id(owner) % len(_locks)]


def is_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(source, "read")


def on_disk(file: object) -> io.FileIO | None:
    """The unbuffered file behind an open one, if it holds the very same bytes."""
    return raw if isinstance(raw := getattr(file, "raw", None), io.FileIO) else None


def is_seekable(file: Any) -> bool:
    try:
        return bool(file.seekable())
    except AttributeError:  # it lacks the method, or wraps a stream that does, as a streamed tar's members do
        return False


def name_of(source: object) -> str:
    if isinstance(source, Page):
        return f"{name_of(source.document.source)}, page {source.number}"
    if isinstance(source, TimeRange):
        return name_of(source.source)
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)[:300]
    name = getattr(source, "filename", None) or getattr(source, "name", None)
    return name if isinstance(name, str) else f"<{type(source).__name__}>"


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Put a name in front of any MediaError."""
    try:
        yield
    except MediaError as error:
        raise MediaError(f"{name}: {error}") from error.__cause__


@contextmanager
def opened(source: Any) -> Iterator[IO[bytes]]:
    """The source as a seekable file, at its start. A caller's own file is left open."""
    with ExitStack() as stack:
        try:
            if isinstance(source, bytes | bytearray | memoryview):
                file: IO[bytes] = io.BytesIO(source)
            elif isinstance(source, str | os.PathLike):
                file = stack.enter_context(Path(source).expanduser().open("rb"))
            elif isinstance(source, io.TextIOBase):
                raise MediaError("the file is open as text; open it with 'rb'")
            elif inspect.iscoroutinefunction(source.read):
                raise MediaError("it is read by awaiting; give the bytes that `await file.read()` returns")
            else:
                stack.enter_context(lock_for(source))
                file = source
            if not is_seekable(file):
                file = io.BytesIO(_as_bytes(file.read()))
            file.seek(0)
            if not _as_bytes(file.read(1)):
                raise MediaError("empty file")
            file.seek(0)
        except FileNotFoundError as error:
            raise MediaError(
                "missing: there is no such file" + "; addresses are not fetched" * ("://" in str(source))
            ) from error
        except (OSError, ValueError) as error:
            raise MediaError(f"it cannot be read: {getattr(error, 'strerror', None) or error}") from error
        yield file


def _as_bytes(content: object) -> bytes:
    """Decoders such as OpenCV's have a `read` too."""
    if not isinstance(content, bytes | bytearray | memoryview):
        raise MediaError(f"reading it gives a {type(content).__name__}; give its path, or a file opened with 'rb'")
    return content  # type: ignore[return-value]


class Nameless:
    """A file without its name, which a decoder would take as a hint of the format."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.tell, self._file = file.read, file.tell, file

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError):  # decoders probe before the start of short files
            return -1
