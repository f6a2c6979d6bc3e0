"""The heart of every product: a tile of sums that stays in the registers.

It works on 32-bit words. A word holds one float32, two bfloat16, or two or four levels, and `dot` multiplies all that
two words hold and adds it to a sum. So the same loop serves every dtype.
"""

import operator
from collections.abc import Sequence
from functools import reduce

import torch

from mmproj.runtime.cpu.fused.functions import nearest_integer
from mmproj.runtime.cpu.jit import instructions
from mmproj.runtime.cpu.jit.language import Type, Value, Variable, as_type, call, constant, loop, vector
from mmproj.runtime.cpu.jit.memory import ELEMENTS, Pointer, Span

Tile = list[list[Variable]]
"""For each of its rows, a few vectors."""
ZERO = 128
"""The level that stands for 0, since one side of a product of bytes must be unsigned."""


def per_word(dtype: torch.dtype) -> int:
    return 4 // dtype.itemsize


def columns() -> int:
    """The width of a tile."""
    return instructions.current().lanes * instructions.current().tile_vectors


def tile_spans(row: Value | int = 0) -> list[Span]:
    """The vectors of one row, in memory whose rows are as wide as a tile."""
    return [Span(row * columns() + start) for start in range(0, columns(), vector().lanes)]


def packed(dtype: torch.dtype, parts: Sequence[Value]) -> Value:
    """Words from as many vectors as a word has parts. A bfloat16 is cut short, and a level is rounded."""
    size = 8 * dtype.itemsize
    if dtype == torch.float32:
        return parts[0].bits_as("i32")
    if dtype == torch.bfloat16:
        return (parts[0].bits_as("i32") >> size) | (parts[1].bits_as("i32") & -(1 << size))
    levels = ((nearest_integer(part) & (1 << size) - 1) << place * size for place, part in enumerate(parts))
    return reduce(operator.or_, levels)


def no_sums(dtype: torch.dtype) -> Value:
    return constant(vector("float" if dtype.is_floating_point else "i32"), 0)


def as_floats(sums: Value) -> Value:
    return sums if sums.type.element == "float" else sums.cast("sitofp", vector())


def dot(dtype: torch.dtype, sums: Value, unsigned: Value, signed: Value) -> Value:
    """The sums, plus the products of what the words hold. The two sides differ only if they hold bytes."""
    if dtype == torch.float32:
        return sums + unsigned.bits_as("float") * signed.bits_as("float")
    known, lanes = instructions.current(), sums.type.lanes
    if dtype == torch.uint8 and known.has_vnni:
        return call(sums.type, known.dots[dtype], sums, unsigned, signed)
    parts = Type("bfloat" if dtype == torch.bfloat16 else ELEMENTS[dtype], per_word(dtype) * lanes)
    a, b = unsigned.cast("bitcast", parts), signed.cast("bitcast", parts)
    if dtype == torch.bfloat16:
        return call(sums.type, known.dots[dtype], sums, a, b)
    if dtype == torch.uint8:  # pairs of products come in 16 bits, and a product with ones sums those
        pairs = Type("i16", 2 * lanes)
        a, b = call(pairs, known.dots[dtype], a, b), constant(pairs, 1)
    return sums + call(sums.type, known.dots[torch.int16], a, b)


def takes_one_instruction(dtype: torch.dtype) -> bool:
    """Whether `dot` does. If not, it needs registers for what lies between."""
    return dtype.is_floating_point or instructions.current().has_vnni


def empty_tile(dtype: torch.dtype, height: int) -> Tile:
    return [[Variable(no_sums(dtype)) for _ in tile_spans()] for _ in range(height)]


def tile_places(tile: Tile) -> list[tuple[Span, Variable]]:
    """Each of its vectors, with its place in memory whose rows are as wide as a tile."""
    return [pair for number, row in enumerate(tile) for pair in zip(tile_spans(number), row, strict=True)]


def _words_at_once(dtype: torch.dtype) -> int:
    """For one round of a product's loop. Its own instructions slow a small tile, most of all on a core that is shared.

    Beyond two words, LLVM reorders sums that are added apart from their products, and runs out of registers.
    """
    if not takes_one_instruction(dtype):
        return 2
    return 4 if instructions.current().tile_vectors < 4 else 1


def multiply(
    tile: Tile,
    rows: Sequence[Pointer],
    panel: Pointer,
    words: Value,
    *,
    step: Value | int = 1,
    signed_rows: bool = False,
    ahead: tuple[Pointer, Value] | None = None,
) -> None:
    """Add to the tile the products of a few rows with each column of a panel, which is laid out as [word, column].

    A row's words lie `step` apart. Of levels, the rows are unsigned and the panel is signed, or with `signed_rows`
    the other way about. `ahead` is memory that will soon be needed, and how much of it to fetch with each word.
    """

    def add(first: Value, count: int) -> None:
        lines, starts = panel.view(torch.int32) + first * columns(), [x.view(torch.int32) + first * step for x in rows]
        for word in range(count):
            vectors = [lines[span] for span in tile_spans(word)]
            for start, totals in zip(starts, tile, strict=True):
                one = as_type(vector("i32"), start[word * step])
                for many, total in zip(vectors, totals, strict=True):
                    total.value = dot(rows[0].dtype, total.value, *((many, one) if signed_rows else (one, many)))

    at_once = _words_at_once(rows[0].dtype)
    whole = words - words % at_once
    for word in loop(whole, at_once, rounds=1000):
        if ahead:
            (ahead[0] + word * ahead[1]).prefetch()
        add(word, at_once)
    for word in loop(words, start=whole) if at_once > 1 else ():
        add(word, 1)
