"""Our limit on a picture's size in the place of Pillow's, which 200 MP photos exceed.

Pillow's is one number for the whole process, and changing it even briefly would unguard other threads. So its check
is wrapped, and stays as it was for every caller but us.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from PIL import Image

from mmproj.media.pixels import check_size

_is_ours = ContextVar("is_ours", default=False)
_pillows_check = Image._decompression_bomb_check


def _check(size: tuple[int, int], **how: Any) -> None:
    if _is_ours.get():
        check_size(max(size[1], 1), max(size[0], 1))
    else:
        _pillows_check(size, **how)


Image._decompression_bomb_check = _check


@contextmanager
def our_limit() -> Iterator[None]:
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)


def unlimit_avif(image: Any) -> None:
    """Its plug-in hands half of Pillow's limit to the decoder, too little for 48 MP. With 0, libavif's own holds."""
    get_frame = image._decoder.get_frame
    image._decoder = SimpleNamespace(get_frame=lambda number, *limit: get_frame(number, *[0] * len(limit)))
