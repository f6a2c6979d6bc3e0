"""A call of a kernel: what it is given, and how the machine code finds that."""

from __future__ import annotations

import math
import struct
from array import array
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count, pairwise
from typing import Any, NamedTuple

import torch

from mmproj.runtime.cpu.jit.compiling import ENTRY, MachineCode, compiled
from mmproj.runtime.cpu.jit.instructions import InstructionSet
from mmproj.runtime.cpu.jit.language import INDEX, POINTER, Program, Type, Value, Variable, emit, loop, program, repeat
from mmproj.runtime.cpu.jit.memory import LINE, Matrix, Pointer

RESULT = 0


class Layout(NamedTuple):
    """All that is known of a tensor before a call: everything but its address. The kernel gets it as a `Matrix`."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    """None if it is contiguous, or is to be made so."""
    number: int = RESULT
    """Which of the call's tensors it is. The result comes first."""

    def joined(self) -> Layout:
        """The same tensor, with its last two axes as one."""
        *leading, outer, inner = self.shape
        strides = (*self.strides[:-2], 1) if self.strides and self.strides[-2:] == (inner, 1) else None
        return self._replace(shape=(*leading, outer * inner), strides=strides)

    def row_stride(self) -> int | None:
        """None unless the strides say that its rows are dense and evenly spaced."""
        if self.strides is None or self.strides[-1] != 1:
            return None
        axes = [(size, stride) for size, stride in zip(self.shape[:-1], self.strides, strict=False) if size > 1]
        is_even = all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes))
        return (axes[-1][1] if axes else 0) if is_even else None


class Scratch(NamedTuple):
    """Asks for memory of each thread's own, which the kernel gets as a `Pointer`. It holds anything at first."""

    elements: int
    dtype: torch.dtype = torch.float32


class Call:
    """`kernel(tasks, *args)`, to be run on each thread. Its loop over `tasks` gives it a share of that many numbers.

    A number reaches the kernel as a `Value`. What is not a number, a `Layout` or a `Scratch` reaches it as it is. A
    kernel is compiled once for each set of those, and of dtypes, so sizes never lead to new code.
    """

    def __init__(self, kernel: Callable[..., None], tasks: int, *args: Any) -> None:
        self.kernel, self.tasks, self.scratch_bytes = kernel, tasks, 0
        self.result = next(arg for arg in args if isinstance(arg, Layout) and arg.number == RESULT)
        self.to_make_contiguous: set[int] = set()
        self.words = array("q")
        self._kinds = tuple(map(self._lay_out, args))

    def _lay_out(self, arg: Any) -> tuple[type | None, Any]:
        if isinstance(arg, Layout):
            *leading, width = arg.shape
            if (stride := arg.row_stride()) is None:
                self.to_make_contiguous.add(arg.number)
                stride = width if leading else 0  # so a vector is every row that is asked for
            self.words.extend([arg.number, math.prod(leading), width, stride])
            return Matrix, arg.dtype
        if isinstance(arg, Scratch):
            self.words.append(self.scratch_bytes)
            self.scratch_bytes += -(-arg.elements * arg.dtype.itemsize // LINE) * LINE
            return Pointer, arg.dtype
        if type(arg) in (int, float):
            self.words.append(arg if isinstance(arg, int) else int.from_bytes(struct.pack("<f", arg), "little"))
            return Value, type(arg)
        return None, arg

    def code(self, instructions: InstructionSet) -> MachineCode:
        return _code(self.kernel, self._kinds, instructions)


class Frame(NamedTuple):
    """What differs from one run of a call to the next. These words are followed by the tensors' addresses."""

    tasks: int
    threads: int
    counters: int
    """The address of a line of zeros for each thread."""
    scratch: int
    scratch_bytes: int
    words: int
    """The address of the call's words."""


@cache
def _code(kernel: Callable[..., None], kinds: tuple[Any, ...], instructions: InstructionSet) -> MachineCode:
    earlier = program.set(written := Program())
    try:
        _trace(kernel, kinds, Value(INDEX, "%thread"), Pointer(Value(POINTER, "%frame"), torch.int64))
    finally:
        program.reset(earlier)
    return compiled(written.text(f"@{ENTRY}(i64 %thread, i64 %end, ptr %frame)"), instructions)


def _trace(kernel: Callable[..., None], kinds: tuple[Any, ...], thread: Value, frame: Pointer) -> None:
    """Write the code that reads each argument, and then the kernel's own."""

    def pointer(address: Value, dtype: torch.dtype = torch.int64) -> Pointer:
        return Pointer(address.cast("inttoptr", POINTER), dtype)

    tasks, threads, counters, scratch, scratch_bytes, words = (frame[at] for at in range(len(Frame._fields)))
    addresses, own_scratch = frame + len(Frame._fields), pointer(scratch, torch.uint8) + thread * scratch_bytes
    word = (pointer(words)[at] for at in count())

    def argument(kind: type | None, detail: Any) -> Any:
        if kind is Matrix:
            return Matrix(pointer(addresses[next(word)], detail), next(word), next(word), next(word))
        if kind is Pointer:
            return (own_scratch + next(word)).view(detail)
        if kind is Value:
            return next(word) if detail is int else next(word).cast("trunc", Type("i32")).bits_as("float")
        return detail

    kernel(_share_of(tasks, threads, thread, pointer(counters, torch.uint8)), *(argument(*each) for each in kinds))


def _share_of(tasks: Value, threads: Value, thread: Value, counters: Pointer) -> Iterator[Value]:
    """Each thread has its own run of tasks, so it tends to meet the rows that it wrote last. Then it helps others."""
    for turn in loop(threads):
        owner = (thread + turn) % threads
        first, stop = owner * tasks // threads, (owner + 1) * tasks // threads
        claim = f"atomicrmw add {(counters + owner * LINE).address}, i64 1 monotonic"
        task = Variable(first + emit(INDEX, claim))
        for _ in repeat(task, stop):
            yield task.value
            task.value = first + emit(INDEX, claim)
