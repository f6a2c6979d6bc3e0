"""Running a kernel on torch's own threads, so that no second pool spins against them."""

import ctypes
import math
from array import array
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmproj.hir.facts import expect
from mmproj.runtime.allocating import REUSED_BYTES, fresh_empty
from mmproj.runtime.cpu.jit import instructions
from mmproj.runtime.cpu.jit.calls import RESULT, Call, Frame, Layout
from mmproj.runtime.cpu.jit.compiling import MachineCode
from mmproj.runtime.cpu.jit.instructions import InstructionSet
from mmproj.runtime.cpu.jit.memory import ELEMENTS, LINE

_CPU = torch.device("cpu")


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """All the memory that kernels write comes from here."""
    if math.prod(shape) * dtype.itemsize > REUSED_BYTES:
        return fresh_empty(shape, dtype)
    return torch.empty(shape, dtype=dtype, device=_CPU)


def launch(plan: Callable[..., Call], tensors: tuple[Tensor, ...], *settings: Any) -> Tensor:
    """The result of the call that `plan(layouts, *settings)` gives, where `layouts` are the tensors'.

    `plan` must refuse all that would take its kernel outside the tensors. It runs once for each set of layouts and
    settings, since the Python between two kernels keeps every other thread waiting.
    """
    looks = tuple([(x.dtype, x.shape, x.stride(), x.is_cpu) for x in tensors])
    call, code = _planned(plan, looks, settings, instructions.current())
    held = [result := allocate(call.result.shape, call.result.dtype), *tensors]
    if not call.tasks:
        return result
    for number in call.to_make_contiguous:
        held[number] = held[number].contiguous()

    threads = min(torch.get_num_threads(), call.tasks)
    scratch, counters = allocate((threads, call.scratch_bytes), torch.uint8), array("q", bytes(LINE * threads))
    start = Frame(call.tasks, threads, _address(counters), scratch.data_ptr(), call.scratch_bytes, _address(call.words))
    frame = array("q", [*start, *map(Tensor.data_ptr, held)])
    if _parallel_for()(0, threads, 1, code.address, _address(frame)):
        raise RuntimeError("torch could not run a kernel on its threads")
    return result


@lru_cache(maxsize=1024)
def _planned(
    plan: Callable[..., Call], looks: tuple[Any, ...], settings: tuple[Any, ...], known: InstructionSet
) -> tuple[Call, MachineCode]:
    layouts = []
    for number, (dtype, shape, strides, is_cpu) in zip(count(RESULT + 1), looks):
        expect(is_cpu and dtype in ELEMENTS and shape, "a kernel takes tensors on the CPU, with at least one axis")
        layouts.append(Layout(dtype, tuple(shape), strides, number))
    call = plan(layouts, *settings)
    return call, call.code(known)


def _address(words: "array[int]") -> int:
    return words.buffer_info()[0]


@cache
def _parallel_for() -> Callable[..., int]:
    """From torch's stable C interface: (begin, end, grain size, function of (begin, end, context), context)."""
    function = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")).torch_parallel_for
    function.argtypes, function.restype = [*[ctypes.c_int64] * 3, *[ctypes.c_void_p] * 2], ctypes.c_int32
    return function
