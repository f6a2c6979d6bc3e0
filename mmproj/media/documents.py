"""PDFs and TIFFs, whose pages are each a picture."""

import hashlib
import io
import os
import threading
import weakref
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from mmproj.errors import MediaError
from mmproj.media.cells import source_in
from mmproj.media.image.pdf import is_pdf
from mmproj.media.image.reading import decoding, open_image, page_frames
from mmproj.media.parts import Page
from mmproj.media.source import File, blaming, is_file, name_of, opened

Pages = Iterable[int] | Literal["all"]

MAX_PAGES = 100_000
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class Document:
    """It is opened and hashed once, however many pages it has."""

    def __init__(self, source: File) -> None:
        self.lock, files = threading.RLock(), ExitStack()
        weakref.finalize(self, files.close)
        if isinstance(source, str | os.PathLike):
            self.source: Path | bytes = Path(source).expanduser()
        else:
            with opened(source) as file:
                self.source = file.read()
        self._file = files.enter_context(opened(self.source))
        with decoding():
            self._image = open_image(self._file)
            self.frames = page_frames(self._image)
        if len(self.frames) > MAX_PAGES:
            raise MediaError(f"its {len(self.frames):,} pages are past the limit of {MAX_PAGES:,}; split it")

    @cached_property
    def digest(self) -> str:
        with self.lock:
            self._file.seek(0)
            return hashlib.file_digest(self._file, "sha256").hexdigest()  # type: ignore[call-overload]

    def turned_to(self, number: int) -> Image.Image:
        """The caller holds the lock."""
        self._image.seek(self.frames[number - 1])
        return self._image

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return Document, (self.source.absolute() if isinstance(self.source, Path) else self.source,)


def pages_of(source: File, pages: Pages = "all") -> list[Page]:
    """The pages of a PDF or a TIFF, as sources of pictures. Any other image is a document of one page.

    Args:
        source: A path, bytes or a file object.
        pages: Their numbers, counted from 1 as a viewer shows them, such as `range(1, 4)`.

    Raises:
        MediaError: If it cannot be read, or has no such page.

    Example:
        front.prepare([{"role": "user", "content": [*mmproj.pages_of("report.pdf", [1, 2]), "Sum it up."]}])
    """
    with blaming(name_of(source := source_in(source))):
        if not is_file(source):
            raise MediaError("only a file has pages: give a path, bytes or a file object")
        document = Document(source)
        count, chosen = len(document.frames), list[Page]()
        if (isinstance(pages, str | bytes) and pages != "all") or not isinstance(pages, Iterable):
            raise MediaError(f'pages must be "all" or their numbers, such as [1] or range(1, 4), not {pages!r}')
        for number in range(1, count + 1) if isinstance(pages, str) else pages:
            if not isinstance(number, Integral) or not 1 <= int(number) <= count:
                raise MediaError(f"it has no page {number!r}: they are counted from 1 to {count}")
            chosen.append(Page(document, int(number)))
        return chosen


def pages_if_document(source: Any) -> list[Page]:
    """Those of a PDF, or of a TIFF that has several. None of anything else, nor of a file that cannot be read."""
    if isinstance(source, str | os.PathLike | bytes | io.BytesIO):
        with suppress(MediaError), opened(source) as file:
            if is_pdf(start := file.read(16)) or start.startswith(_TIFF):
                pages = pages_of(source)
                return pages if is_pdf(start) or len(pages) > 1 else []
    return []
