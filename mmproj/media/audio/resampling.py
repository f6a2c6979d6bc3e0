"""Resampling a stream with a state that is plain data, which soxr's own stream is not."""

import math
from typing import NamedTuple

import numpy as np
import soxr

from mmproj.media.audio.reading import Samples

MARGIN_SECONDS = 0.02
"""Beyond this distance soxr's filter has died away, for any source of 8 kHz or more."""


class Resampling(NamedTuple):
    source_rate: int
    rate: int
    held: Samples = np.empty(0, np.float32)
    """The source's samples from `start` on."""
    start: int = 0
    given: int = 0
    """The samples that have been returned."""

    @property
    def margin(self) -> int:
        """In returned samples: how far they stay behind the source."""
        return (
            0
            if self.source_rate == self.rate
            else math.ceil(MARGIN_SECONDS * self.rate * max(8000 / self.source_rate, 1))
        )

    def advanced(self, samples: Samples, ends: bool) -> tuple["Resampling", Samples]:
        """The next state, and the samples that no later input can change."""
        if self.source_rate == self.rate:
            return self, samples
        held, first = np.concatenate([self.held, samples]), self.start * self.rate // self.source_rate
        resampled = soxr.resample(held, self.source_rate, self.rate)
        given = max(first + len(resampled) - (0 if ends else self.margin), self.given)
        # What is held must start where the two rates' samples coincide.
        common = math.gcd(self.source_rate, self.rate)
        start = max(given - self.margin, 0) // (self.rate // common) * (self.source_rate // common)
        state = self._replace(held=held[start - self.start :].copy(), start=start, given=given)
        return state, resampled[self.given - first : given - first]
