"""How a kernel reads and writes tensors. Whatever their dtype, it computes on lanes of 32 bits."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from mmproj.runtime.cpu.jit.language import (
    INDEX,
    POINTER,
    Operand,
    Type,
    Value,
    Variable,
    across_lanes,
    as_type,
    call,
    constant,
    emit,
    loop,
    vector,
    when,
    where,
    write,
)

ELEMENTS = {
    torch.float32: "float",
    torch.bfloat16: "i16",
    torch.uint8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}
LINE = 64
"""The bytes in a line of the cache."""
_I32 = Type("i32")


class Span(NamedTuple):
    """One vector's worth of a row. Lanes outside the mask are read as zero, and their memory is never touched."""

    start: Value | int
    mask: Value | None = None

    @staticmethod
    def within(width: Value, start: Value | int) -> Span:
        places = constant(vector("i32"), range(vector().lanes))
        return Span(start, places < (width - start).cast("trunc", _I32))

    def masked(self, x: Value, otherwise: float = 0) -> Value:
        return x if self.mask is None else where(self.mask, x, otherwise)


def spans(width: Value) -> Iterator[Span]:
    """A loop along a row. Its body is written twice: for the whole vectors, and for what is left."""
    whole = width - width % vector().lanes
    for start in loop(whole, vector().lanes):
        yield Span(start)
    with when(whole < width):
        yield Span.within(width, whole)


def sums_along(width: Value, *rows: Callable[[Span], Value]) -> list[Value]:
    """The sum of each row's values, in every lane. One pass takes them all."""
    totals = [Variable(constant(vector(), 0)) for _ in rows]
    for span in spans(width):
        for total, row in zip(totals, rows, strict=True):
            total.value += span.masked(row(span))
    return [across_lanes(operator.add, total.value) for total in totals]


def to_bfloat16(x: Value) -> Value:
    """The bits of the nearest bfloat16."""
    return call(vector("bfloat"), "llvm.x86.avx512bf16.cvtneps2bf16.512", x).cast("bitcast", vector("i16"))


def from_bfloat16(bits: Value) -> Value:
    return (bits.cast("zext", vector("i32")) << 16).bits_as("float")


@dataclass(frozen=True)
class Pointer:
    """Indexed by a number, it gives an element. Indexed by a `Span`, it gives a vector.

    Floats and bytes are read as float32. Bytes and other integers are written from the low bits of 32-bit lanes.
    """

    address: Value
    dtype: torch.dtype

    def __add__(self, elements: Value | int) -> Pointer:
        moved = f"getelementptr {ELEMENTS[self.dtype]}, {self.address}, {as_type(INDEX, elements)}"
        return Pointer(emit(POINTER, moved), self.dtype)

    def view(self, dtype: torch.dtype) -> Pointer:
        return Pointer(self.address, dtype)

    def __getitem__(self, at: Span | Value | int) -> Value:
        if not isinstance(at, Span):
            return emit(Type(ELEMENTS[self.dtype]), f"load {ELEMENTS[self.dtype]}, {(self + at).address}, align 1")
        type, address = vector(ELEMENTS[self.dtype]), (self + at.start).address
        if at.mask is None:
            held = emit(type, f"load {type}, {address}, align 1")
        else:
            held = call(type, self._masked("load"), address, constant(_I32, 1), at.mask, constant(type, 0))
        if self.dtype == torch.bfloat16:
            return from_bfloat16(held)
        return held.cast("uitofp", vector()) if self.dtype == torch.uint8 else held

    def __setitem__(self, at: Span, x: Operand) -> None:
        x, address = as_type(vector("float" if self.dtype.is_floating_point else "i32"), x), (self + at.start).address
        if self.dtype == torch.bfloat16:
            x = to_bfloat16(x)
        elif self.dtype.itemsize < 4:
            x = x.cast("trunc", vector(ELEMENTS[self.dtype]))
        if at.mask is None:
            write(f"store {x}, {address}, align 1")
        else:
            call(None, self._masked("store"), x, address, constant(_I32, 1), at.mask)

    def _masked(self, access: str) -> str:
        return f"llvm.masked.{access}.v{vector().lanes}{ELEMENTS[self.dtype].replace('float', 'f32')}.p0"

    def prefetch(self, elements: Value | int = 1) -> None:
        """Ask for these elements to be brought to the second cache. That is harmless at any address."""
        reading, second_cache, data = (constant(_I32, number) for number in (0, 2, 1))
        step = LINE // self.dtype.itemsize
        for start in range(0, elements, step) if isinstance(elements, int) else loop(elements, step):
            call(None, "llvm.prefetch.p0", (self + start).address, reading, second_cache, data)


@dataclass(frozen=True)
class Matrix:
    """A tensor as a kernel sees it: its last axis is a row, and the others count rows. Indexing gives a row."""

    start: Pointer
    rows: Value
    width: Value
    stride: Value

    def __getitem__(self, row: Value | int) -> Pointer:
        return self.start + self.stride * row

    def from_column(self, column: Value) -> Matrix:
        return Matrix(self.start + column, self.rows, self.width - column, self.stride)

    @property
    def dtype(self) -> torch.dtype:
        return self.start.dtype
