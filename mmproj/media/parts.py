"""Sources that are a part of another: a page of a document, or a range of a recording's or a video's time."""

import math
import threading
from dataclasses import dataclass
from numbers import Real
from typing import Any, Protocol

from PIL import Image

from mmproj.errors import MediaError


class Paged(Protocol):
    """An open document, which its pages share."""

    source: Any
    lock: threading.RLock

    @property
    def digest(self) -> str: ...

    def turned_to(self, number: int) -> Image.Image: ...


@dataclass(frozen=True)
class Page:
    """One page of a PDF or a TIFF, as the source of a picture. `pages_of` makes them.

    Attributes:
        number: Counted from 1, as a viewer shows it.
    """

    document: Paged
    number: int


@dataclass(frozen=True, eq=False)
class TimeRange:
    """A part of a recording or a video, as a source. It gives what a file of that part alone would give.

    Args:
        source: The whole.
        start: In seconds.
        end: In seconds. Without one, or past the whole's end, the part goes to that end.

    Raises:
        MediaError: If the times are not in order.

    Example:
        front.encode_audio([mmproj.TimeRange("talk.flac", start, start + 30) for start in (0, 60)])
    """

    source: Any
    start: float = 0.0
    end: float = math.inf

    def __post_init__(self) -> None:
        are_numbers = all(isinstance(time, Real) for time in (self.start, self.end))
        if not are_numbers or not 0 <= self.start < self.end:
            raise MediaError(
                f"a range is in seconds, from 0 on, and starts before it ends: not {self.start!r} to {self.end!r}"
            )

    def too_late(self) -> MediaError:
        """The error for a whole that holds nothing of this range."""
        return MediaError(f"it ends before the range starts, at {self.start:g} s")
