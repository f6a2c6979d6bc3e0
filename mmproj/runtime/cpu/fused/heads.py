"""One thread's work on one head of attention, in float32, bfloat16 or 8 bits.

It takes as many queries as a tile is wide. Each lane of a vector is one query, so the softmax needs nothing from other
lanes. Keys come a block at a time, and the sums so far are scaled down whenever a block holds a higher score, so the
scores of one block are all that is ever kept.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import torch

from mmproj.runtime.cpu.fused.functions import EXP2, exp2, hadamard, magnitude_bits, nearest_integer
from mmproj.runtime.cpu.fused.tiles import (
    ZERO,
    as_floats,
    columns,
    dot,
    empty_tile,
    multiply,
    no_sums,
    packed,
    per_word,
    tile_places,
    tile_spans,
)
from mmproj.runtime.cpu.int8 import TINY, TOP
from mmproj.runtime.cpu.jit import instructions
from mmproj.runtime.cpu.jit.language import (
    Value,
    Variable,
    as_type,
    at_least,
    at_most,
    constant,
    loop,
    round_up,
    shuffle,
    vector,
)
from mmproj.runtime.cpu.jit.memory import Matrix, Pointer, Span, from_bfloat16, spans, to_bfloat16

BLOCK_KEYS = 120
WIDEST_ROUNDED = 4096
"""The scores of a wider head's levels might not fit in 32 bits."""
_FINE_TOP, _FINE_ONE = 511, 2**14
"""In 16 bits: the highest level, and the weight of a block's highest score."""
_MIXED = 8
"""As bytes, queries and keys are turned in groups of so many channels. Larger groups gain no more."""
_AHEAD = 16
"""Rows are fetched from memory this long before they are needed."""
_FIXED_POINT = 2.0**15
"""Added to a number below 256, it leaves the fraction in a float32's first byte, and the whole part in its second."""


def height() -> int:
    """The rows of a tile: enough to keep twelve sums in flight. Heads are mostly a multiple of four wide."""
    return max(12 // instructions.current().tile_vectors, 4)


def key_unit() -> int:
    """Keys are padded to a multiple of this, which fills whole tiles and whole words."""
    return math.lcm(height(), 4)


class Rotary(NamedTuple):
    cos: Matrix
    sin: Matrix
    angles: Value
    """How many there are in each group."""

    def turn(self, row: Value, source: Pointer, into: Pointer) -> None:
        for group in loop(self.cos.width, self.angles):
            first, second = 2 * group, 2 * group + self.angles
            for span in spans(self.angles):
                a, b = (source + first)[span], (source + second)[span]
                cos, sin = (self.cos[row] + group)[span], (self.sin[row] + group)[span]
                (into + first)[span], (into + second)[span] = a * cos - b * sin, b * cos + a * sin


def _transposed(source: Pointer, stride: Value | int) -> list[Value]:
    """The columns of a square of vectors. Interleaving its two halves often enough turns it over."""
    lanes = vector().lanes
    square, half = [(source + row * stride)[Span(0)] for row in range(lanes)], lanes // 2
    orders = [[start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        square = [shuffle(order, square[at], square[at + half]) for at in range(half) for order in orders]
    return square


def _weights(dtype: torch.dtype, exponents: list[Value], carry: Variable) -> Value:
    """A word of powers of 2. As bytes, each takes on what rounding left of the last, or small ones would be lost."""
    if dtype.is_floating_point:
        return packed(dtype, [exp2(x, EXP2[8 * dtype.itemsize]) for x in exponents])
    if dtype == torch.int16:
        return packed(dtype, [exp2(x, [_FINE_ONE * each for each in EXP2[8]]) for x in exponents])
    word = constant(vector("i32"), 0)
    for place, x in enumerate(exponents):
        bits = (carry.value + exp2(x, [2 * TOP * each for each in EXP2[8]])).bits_as("i32")
        carry.value = (bits & ~0xFF00).bits_as("float")
        word |= (bits >> 8 & 0xFF) << 8 * place
    return word


@dataclass
class Head:
    """The pointers are the thread's scratch memory."""

    width: Value
    pitch: Value
    """The width, padded to whole tiles and whole vectors."""
    scale: Value
    staged: Pointer
    """[row, channel]: rows of q, k or v as float32, on their way to one of the next three."""
    keys: Pointer
    """[key, channel]"""
    values: Pointer
    """[word of keys, channel]"""
    queries: Pointer
    """[word of channels, query]"""
    scores: Pointer
    """[key, query], and then in the same place their weights, as [word of keys, query]"""
    sums: Pointer
    """[channel, query]: the softmax's numerators."""
    totals: Pointer
    """[query]: its denominators."""
    factors: Pointer
    """[query]: what turns scores into exponents of 2."""
    key_steps: Pointer
    value_steps: Pointer
    value_middles: Pointer
    """[channel], and so are the last two: for 8 bits, what the levels stand for."""

    @property
    def _dtype(self) -> torch.dtype:
        return self.keys.dtype

    @property
    def _has_levels(self) -> bool:
        return not self._dtype.is_floating_point

    @property
    def _top(self) -> int:
        return _FINE_TOP if self._dtype == torch.int16 else TOP

    def _stage(self, x: Matrix, first: Value, count: Value, padded: Value, rotary: Rotary | None = None) -> None:
        """Channels are padded with zeros, and rows with the last one."""
        for row in loop(padded):
            at, into = first + at_most(row, count - 1), self.staged + row * self.pitch
            for soon in (x[at + _AHEAD], x[at] + self.width):  # a later row, and the next head
                soon.prefetch(self.width)
            for start in loop(self.pitch, vector().lanes, start=self.width - self.width % vector().lanes):
                into[Span(start)] = 0
            if rotary:
                rotary.turn(at, x[at], into)
            else:
                for span in spans(self.width):
                    into[span] = x[at][span]

    @property
    def _scored_width(self) -> Value:
        return round_up(self.width, _MIXED) if self._dtype == torch.uint8 else self.width

    def _mix(self, rows: Value) -> None:
        """One large channel would make a query's step too coarse for the others. The turn cancels in a score."""
        for span in map(Span, loop(rows * self.pitch, vector().lanes)) if self._dtype == torch.uint8 else ():
            self.staged[span] = hadamard(self.staged[span] * _MIXED**-0.5, _MIXED)

    def _channels(self, rows: Value, steps: Pointer) -> Iterator[tuple[Span, Value, Value]]:
        """A loop over the staged channels. For levels, it finds their steps, and gives their middles and 1 / step."""
        for span in map(Span, loop(self.pitch, vector().lanes)):
            low, high, nan = (Variable(x) for x in (self.staged[span], self.staged[span], constant(vector(), 0)))
            for row in loop(rows) if self._has_levels else ():
                x = (self.staged + row * self.pitch)[span]
                low.value, high.value, nan.value = at_most(low.value, x), at_least(high.value, x), nan.value + x * 0
            steps[span] = at_least(high.value - low.value + nan.value, TINY) / (2 * self._top)
            yield span, low.value * 0.5 + high.value * 0.5, 1 / steps[span]

    def take_keys(self, k: Matrix, first: Value, count: Value, rotary: Rotary | None) -> None:
        """As levels, they lose what all keys share, which the softmax ignores. Their steps go into the queries."""
        self._stage(k, first, count, rows := round_up(count, key_unit()), rotary)
        self._mix(rows)
        for span, middle, per_step in self._channels(rows, self.key_steps):
            for row in loop(rows):
                x = (self.staged + row * self.pitch)[span]
                key = nearest_integer((x - middle) * per_step) + ZERO if self._has_levels else x
                (self.keys + row * self.pitch)[span] = key

    def take_values(self, v: Matrix, first: Value, count: Value) -> None:
        self._stage(v, first, count, rows := round_up(count, key_unit()))
        per = per_word(self._dtype)
        for span, middle, per_step in self._channels(rows, self.value_steps):
            self.value_middles[span] = middle
            for word in loop(rows // per):
                parts = [(self.staged + (word * per + at) * self.pitch)[span] for at in range(per)]
                parts = [(x - middle) * per_step for x in parts] if self._has_levels else parts
                (self.values.view(torch.int32) + word * self.pitch)[span] = packed(self._dtype, parts)

    def take_queries(self, q: Matrix, first: Value, count: Value, rotary: Rotary | None) -> None:
        """Vectors past the last query keep whatever they held, which reaches no other lane."""
        lanes, per = vector().lanes, per_word(self._dtype)
        self._stage(q, first, count, rows := round_up(count, lanes), rotary)
        self._mix(rows)
        for query in loop(count, lanes):
            own, factor = self.sums + query, as_type(vector(), self.scale)  # the sums are not yet in use
            for channel in loop(self.pitch, lanes):
                for at, x in enumerate(_transposed(self.staged + query * self.pitch + channel, self.pitch)):
                    (own + channel * columns())[Span(at * columns())] = x
            if self._has_levels:
                peak = Variable(magnitude_bits(constant(vector(), TINY)))
                for channel in loop(self._scored_width):
                    own[Span(channel * columns())] = x = own[Span(channel * columns())] * self.key_steps[channel]
                    peak.value = at_least(peak.value, magnitude_bits(x))
                step = peak.value.bits_as("float") / self._top
                factor, per_step = factor * step, 1 / step
            self.factors[Span(query)] = factor
            for word in loop(self.pitch // per):
                parts = [own[Span((word * per + at) * columns())] for at in range(per)]
                if self._has_levels:
                    parts = [x * per_step for x in parts]
                elif self._dtype == torch.bfloat16:
                    parts = [from_bfloat16(to_bfloat16(x)) for x in parts]
                self.queries.view(torch.int32)[Span(word * columns() + query)] = packed(self._dtype, parts)

    def _words(self, count: Value) -> Value:
        return (count + (per_word(self._dtype) - 1)) // per_word(self._dtype)

    def _score(self, first: Value, count: Value) -> list[Value]:
        """A block of keys times the queries. It gives each query's highest score."""
        highest = [Variable(constant(vector(), -math.inf)) for _ in tile_spans()]
        words = self._words(self._scored_width)
        for top in loop(count, height()):
            keys = [self.keys + (first + top + row) * self.pitch for row in range(height())]
            own, tile = self.scores + top * columns(), empty_tile(self._dtype, height())
            multiply(tile, keys, self.queries, words)
            for (span, total), best in zip(tile_places(tile), cycle(highest)):
                own[span] = x = as_floats(total.value)
                best.value = at_least(best.value, x)
        for key in loop(round_up(count, key_unit()), start=count):
            for span in tile_spans(key):
                self.scores[span] = -math.inf
        return [best.value for best in highest]

    def _weigh(self, count: Value, highest: list[Value]) -> list[Value]:
        """Scores become weights, relative to the block's highest. It gives their sums, as they are once rounded."""
        dtype, per = self._dtype, per_word(self._dtype)
        ones, factors = packed(dtype, [constant(vector(), 1)] * per), [self.factors[span] for span in tile_spans()]
        totals = [Variable(no_sums(dtype)) for _ in tile_spans()]
        carries = [Variable(constant(vector(), _FIXED_POINT + 0.5)) for _ in tile_spans()]
        for word in loop(self._words(count), rounds=100):
            scores, into = self.scores + word * (per * columns()), self.scores.view(torch.int32) + word * columns()
            for span, best, factor, total, carry in zip(tile_spans(), highest, factors, totals, carries, strict=True):
                exponents = [((scores + at * columns())[span] - best) * factor for at in range(per)]
                into[span] = weights = _weights(dtype, exponents, carry)
                total.value = dot(dtype, total.value, weights, ones)
        return [as_floats(total.value) for total in totals]

    def _gather(self, first: Value, count: Value, old_shares: list[Value], new_shares: list[Value]) -> None:
        """The block's values, weighted, join the sums."""
        values, words = self.values.view(torch.int32) + self._words(first) * self.pitch, self._words(count)
        for top in loop(self.width, height()):
            channels = [(values + top + row).view(self._dtype) for row in range(height())]
            own, tile = self.sums + top * columns(), empty_tile(self._dtype, height())
            multiply(tile, channels, self.scores, words, step=self.pitch, signed_rows=True)
            for (span, total), old, new in zip(tile_places(tile), cycle(old_shares), cycle(new_shares)):
                own[span] = own[span] * old + as_floats(total.value) * new

    def attend(self, length: Value) -> None:
        """The queries meet every key."""
        for start in loop(self.pitch * columns(), vector().lanes):
            self.sums[Span(start)] = 0
        for span in tile_spans():
            self.totals[span] = 0
        records = [Variable(constant(vector(), -math.inf)) for _ in tile_spans()]
        for first in loop(length, BLOCK_KEYS):
            highest = self._score(first, count := at_most(length - first, BLOCK_KEYS))
            weights, old_shares, new_shares = self._weigh(count, highest), [], []
            for span, record, best, weight in zip(tile_spans(), records, highest, weights, strict=True):
                old, record.value = record.value, at_least(record.value, best)
                old_shares.append(exp2((old - record.value) * self.factors[span]))
                new_shares.append(exp2((best - record.value) * self.factors[span]))
                self.totals[span] = self.totals[span] * old_shares[-1] + weight * new_shares[-1]
            self._gather(first, count, old_shares, new_shares)

    def give(self, out: Matrix, first: Value, count: Value) -> None:
        lanes = vector().lanes
        for row in loop(first + count, start=first):
            out[row].prefetch(self.width)
        for top in loop(count, lanes):
            for channel in loop(self.width, lanes):
                for at, x in enumerate(_transposed(self.sums + channel * columns() + top, columns())):
                    (self.staged + (top + at) * self.pitch)[Span(channel)] = x
        for row in loop(count):
            share = 1 / self.totals[row]
            for span in spans(self.width):
                x = (self.staged + row * self.pitch)[span] * share
                out[first + row][span] = (
                    x * self.value_steps[span] + self.value_middles[span] if self._has_levels else x
                )
