"""A PDF as a Pillow image with a frame for each page, which PDFium can draw at any size."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from PIL import ImageFile

from mmproj.errors import MediaError
from mmproj.media.image.pixels import Pixels

DPI = 200
"""A page has no pixels of its own. A model that keeps a picture's size takes it for a scan at this resolution."""
_LONGEST = 4096

_pdfium = threading.RLock()
"""PDFium must not be called by two threads at once, even for different documents."""


def is_pdf(start: bytes) -> bool:
    return start.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"%PDF-")


class PdfImage(ImageFile.ImageFile):
    format = "PDF"

    def _open(self) -> None:
        import pypdfium2

        with _calling_pdfium():
            self._document = pypdfium2.PdfDocument(self.fp)
            weakref.finalize(self, _close, self._document)
            self._document.init_forms()
            self.n_frames = len(self._document)
        self._mode = "RGB"
        self.seek(0)

    def seek(self, frame: int) -> None:
        with _calling_pdfium():
            width, height = self._document.get_page_size(frame)
        scale = min(DPI / 72, _LONGEST / max(width, height))
        self._frame, self._size = frame, (max(round(width * scale), 1), max(round(height * scale), 1))

    def tell(self) -> int:
        return self._frame

    def drawn(self, height: int, width: int) -> Pixels:
        """The page on white, with its annotations and its forms' values, stretched to this size."""
        import pypdfium2
        from pypdfium2 import raw

        pixels = np.full((height, width, 4), 255, np.uint8)
        with _calling_pdfium(), closing(self._document[self._frame]) as page:
            memory = np.ctypeslib.as_ctypes(pixels.reshape(-1))
            with closing(pypdfium2.PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGRx, buffer=memory)) as bitmap:
                how = bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER
                raw.FPDF_RenderPageBitmap(*how)
                if self._document.formenv:
                    raw.FPDF_FFLDraw(self._document.formenv, *how)
        return pixels


@contextmanager
def _calling_pdfium() -> Iterator[None]:
    from pypdfium2 import PdfiumError

    with _pdfium:
        try:
            yield
        except PdfiumError as error:
            raise MediaError(f"a PDF that is damaged or needs a password ({error})") from error


def _close(document: Any) -> None:
    with _pdfium:
        document.close()
