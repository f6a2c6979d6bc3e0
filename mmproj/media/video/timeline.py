"""When a video's frames are shown. Its packets' times may restart, repeat, jump, run in decoding order or be absent."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np


class Stamp(NamedTuple):
    """A packet's place in time, in its stream's ticks."""

    recording: int
    """It rises wherever the clock starts again, as it does in files that were joined end to end."""
    time: int | None
    length: int


class Clock(NamedTuple):
    tick: Fraction
    rate: Fraction
    """The nominal frames a second."""
    longest_gap: float
    """In seconds. A longer one is a jump of the clock, and no pause."""

    def is_step(self, before: Stamp, after: Stamp) -> bool:
        """Whether a player would wait from the one time to the other."""
        if before.recording != after.recording or before.time is None or after.time is None:
            return False
        return 0 < after.time - before.time <= self.longest_gap * self.tick.denominator / self.tick.numerator

    def timeline(self, stamps: Iterable[Stamp]) -> tuple[list[float], float]:
        """Each frame's seconds from the first, and the duration. Where times make no sense, lengths stand in."""
        ordered, nominal = sorted(stamps, key=_order), float(1 / self.rate / self.tick)
        steps = (
            _order(after)[1] - _order(before)[1] if self.is_step(before, after) else before.length or nominal
            for before, after in pairwise(ordered)
        )
        times = np.fromiter(accumulate(steps, initial=0), float) * self.tick.numerator / self.tick.denominator
        count, last = len(times), float(ordered[-1].length * self.tick)
        steady = np.arange(count + 1) * self.rate.denominator / self.rate.numerator
        # A constant rate is exact where the stamps are rounded, as Matroska's are to milliseconds.
        if count > 1 and np.abs(times - steady[:-1]).max() <= min(self.tick, 1e-3) and last < 2 / self.rate:
            return steady[:-1].tolist(), float(steady[-1])
        last = last or (times[-1] / (count - 1) if count > 1 else float(1 / self.rate))
        return times.tolist(), float(times[-1] + last)

    def names_each_frame(self, stamps: Sequence[Stamp], is_reordered: bool) -> bool:
        """Whether a frame can be found by its time. `stamps` are in the order of decoding."""
        ordered = sorted(stamps, key=_order)
        # If the decoder reorders frames but the times never go back, they may be those of decoding.
        if stamps[0].time is None or (is_reordered and ordered == stamps):
            return False
        return all(self.is_step(*pair) for pair in pairwise(ordered))


def _order(stamp: Stamp) -> tuple[int, int]:
    return stamp.recording, stamp.time or 0
