"""Our limit on a picture's size in the place of Pillow's, which 200 MP photos exceed.

Pillow's is one number for the whole process, and changing it even briefly would unguard other threads. So its check
is wrapped for as long as we are reading, and acts as before for every caller but us. If a later Pillow has no such
check to wrap, its own limit holds.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from PIL import Image

from mmproj.media.image.pixels import check_size

_CHECK = "_decompression_bomb_check"
_readers: list[int] = []
"""The threads that are reading, each as often as it has entered."""
_lock = threading.Lock()


def _check(pillows: Any, size: tuple[int, int], *args: Any, **how: Any) -> None:
    if threading.get_ident() in _readers:
        check_size(max(size[1], 1), max(size[0], 1))
    else:
        pillows(size, *args, **how)


@contextmanager
def our_limit() -> Iterator[None]:
    with _lock:
        if not _readers and hasattr(Image, _CHECK):
            setattr(Image, _CHECK, partial(_check, getattr(Image, _CHECK)))
        _readers.append(thread := threading.get_ident())
    try:
        yield
    finally:
        with _lock:
            _readers.remove(thread)
            if not _readers and getattr(wrapper := getattr(Image, _CHECK, None), "func", None) is _check:
                setattr(Image, _CHECK, *wrapper.args)  # type: ignore[union-attr]


def unlimit_avif(image: Any) -> None:
    """Its plug-in hands half of Pillow's limit to the decoder, too little for 48 MP. With 0, libavif's own holds."""
    if get_frame := getattr(getattr(image, "_decoder", None), "get_frame", None):
        image._decoder = SimpleNamespace(get_frame=lambda number, *limit: get_frame(number, *[0] * len(limit)))
