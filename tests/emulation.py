"""Runs a better instruction set's kernels on AVX2, by writing out each instruction that it lacks.

Unlike the real ones, those for floats keep denormal numbers, and may round the last bit otherwise.
"""

import math
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from mmproj.runtime import proofs
from mmproj.runtime.cpu import onednn
from mmproj.runtime.cpu.fused import functions, tiles
from mmproj.runtime.cpu.jit import calls, compiling, instructions, language, memory
from mmproj.runtime.cpu.jit.language import at_least, at_most, vector, where


def _parts(x, bits, signed):
    """The narrow integers of each word."""
    words, element = x.cast("bitcast", vector("i32")), vector(f"i{bits}")
    widen = "sext" if signed else "zext"
    return [(words >> shift).cast("trunc", element).cast(widen, words.type) for shift in range(0, 32, bits)]


def _byte_products(unsigned, signed):
    return [a * b for a, b in zip(_parts(unsigned, 8, False), _parts(signed, 8, True), strict=True)]


def vpdpbusd(sums, unsigned, signed):
    return sum(_byte_products(unsigned, signed), sums)


def pmaddubs(unsigned, signed):
    products = _byte_products(unsigned, signed)
    low, high = (at_most(at_least(sum(pair), -(2**15)), 2**15 - 1) for pair in (products[:2], products[2:]))
    return low & 0xFFFF | high << 16


def pmaddw(x, y):
    return sum(a * b for a, b in zip(_parts(x, 16, True), _parts(y, 16, True), strict=True))


def dpbf16ps(sums, x, y):
    x, y = ([(part << 16).bits_as("float") for part in _parts(each, 16, False)] for each in (x, y))
    return sums + x[1] * y[1] + x[0] * y[0]


def cvtneps2bf16(x):
    bits = x.bits_as("i32")
    nearest = where(x >= -math.inf, bits + 0x7FFF + (bits >> 16 & 1), bits | 1 << 22)
    return (nearest >> 16).cast("trunc", vector("i16"))


def _floor(x):
    return language.call(x.type, f"llvm.floor.v{x.type.lanes}f32", x)


def reduce(x, *_):
    return where(abs(x) >= math.inf, 0, x - _floor(x))


def scalef(x, exponent, *_):
    """In two steps, since the power itself may be beyond a float."""
    whole = _floor(at_most(at_least(exponent, -252), 254))
    for part in (half := _floor(whole * 0.5), whole - half):
        x *= (functions.nearest_integer(part + 127) << 23).bits_as("float")
    return x


_WRITTEN_OUT = {each.__name__: each for each in (vpdpbusd, pmaddubs, pmaddw, dpbf16ps, cvtneps2bf16, reduce, scalef)}


def _call(result, intrinsic, *args):
    if not intrinsic.startswith("llvm.x86.avx512"):
        return language.call(result, intrinsic, *args)
    (name,) = _WRITTEN_OUT.keys() & intrinsic.split(".")
    return _WRITTEN_OUT[name](*args).cast("bitcast", result)


@contextmanager
def running(known):
    """While it is open, graphs are bound and run as on a CPU with this set, which is emulated if this one lacks it."""
    supported = instructions.supported()
    patches = [
        (instructions, "chosen", lambda: known),
        (onednn, "has_bfloat16", lambda: torch.bfloat16 in known.floats),
        (onednn, "has_amx", lambda: False),
        (proofs, "_flaws", {}),
    ]
    if known not in supported:
        patches += [
            (calls, "compiled", lambda text, _: compiling.compiled(text, supported[0])),
            (onednn, "available", lambda: False),
            *((module, "call", _call) for module in (functions, memory, tiles)),
        ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield known
