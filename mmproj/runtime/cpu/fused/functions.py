"""Functions of a vector, mostly lane by lane. A NaN that goes into one comes out of it."""

import math
import operator
from collections.abc import Callable, Sequence

from mmproj.hir import Op, ops
from mmproj.hir.ops.elementwise import QUICK_GELU_SLOPE, sub, truediv
from mmproj.runtime.cpu.jit import instructions
from mmproj.runtime.cpu.jit.language import (
    Operand,
    Type,
    Value,
    alike,
    at_least,
    at_most,
    call,
    constant,
    swapped,
    where,
)

LOG2_E = math.log2(math.e)
_ROUNDER = 1.5 * 2**23
"""A float32 this large has no fraction. Added to a small number, it leaves the nearest integer in the low bits."""

# Minimax polynomials, from the constant term up.
EXP2 = {
    8: (1, 0.665960929, 0.32993242),
    16: (1, 0.695116788, 0.227644985, 0.0770670464),
    32: (1, 0.693151312, 0.24016445, 0.0557999146, 0.00901702851, 0.00186713083),
}
"""2 ** x, from 0 to 1, for a result of so many bits: within a relative 2e-3, 1e-4 and 1e-7."""
_LOG2_TAIL = -1, -1.15107016, -0.459368184, -0.052388065, 0.00730067982, -0.000502870828
"""log2 of the normal distribution's share above x, for x from 0 on. It puts gelu within 7e-7."""


def nearest_integer(x: Value) -> Value:
    """Only the low 16 bits of each lane are that integer's."""
    return (x + _ROUNDER).bits_as("i32")


def magnitude_bits(x: Value) -> Value:
    """They sort as the magnitudes do, with NaN above all, so a search for the largest cannot miss one."""
    return abs(x).bits_as("i32")


def hadamard(x: Value, size: int) -> Value:
    """Each group of `size` lanes times a Hadamard matrix: at each distance, a pair becomes its sum and difference."""
    for distance in (1 << step for step in range(size.bit_length() - 1)):
        signs = constant(x.type, [-1 if lane & distance else 1 for lane in range(x.type.lanes)])
        x = x * signs + swapped(x, distance)
    return x


def sqrt(x: Value) -> Value:
    return call(x.type, f"llvm.sqrt.v{x.type.lanes}f32", x)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    first, *rest = coefficients
    return first + x * (_polynomial(x, rest) if len(rest) > 1 else rest[0])


def exp2(x: Value, coefficients: Sequence[float] = EXP2[32]) -> Value:
    """For x up to 128. A polynomial gives the power of its fraction, and its whole part goes into the exponent."""
    if instructions.current().has_scaling:
        every_lane, down, as_usual = constant(Type("i16"), -1), constant(Type("i32"), 9), constant(Type("i32"), 4)
        fraction = call(x.type, "llvm.x86.avx512.mask.reduce.ps.512", x, down, x, every_lane, as_usual)
        power = _polynomial(fraction, coefficients)
        return call(x.type, "llvm.x86.avx512.mask.scalef.ps.512", power, x, power, every_lane, as_usual)
    x = at_least(x, -127)  # the exponent's bits are then zero, and so is the result
    whole = call(x.type, f"llvm.floor.v{x.type.lanes}f32", x)
    return _polynomial(x - whole, coefficients) * ((whole + (_ROUNDER + 127)).bits_as("i32") << 23).bits_as("float")


def _times_sigmoid(x: Operand, exponent: Value) -> Value:
    """x / (1 + 2 ** exponent)"""
    return x / (1 + exp2(at_most(exponent, 128)))


def sigmoid(x: Value) -> Value:
    return _times_sigmoid(1, x * -LOG2_E)


def tanh(x: Value) -> Value:
    """Near 0 its series, since there the other form loses its digits."""
    return where(abs(x) < 0.2, x * _polynomial(x * x, (1, -1 / 3, 2 / 15, -17 / 315)), 2 * sigmoid(2 * x) - 1)


def gelu(x: Value) -> Value:
    tail = exp2(_polynomial(abs(x), _LOG2_TAIL))
    return x * where(x < 0, tail, 1 - tail)


def gelu_tanh(x: Value) -> Value:
    """(1 + tanh(y)) / 2 is sigmoid(2 * y)."""
    slope = -2 * math.sqrt(2 / math.pi) * LOG2_E
    return _times_sigmoid(x, x * (slope + x * x * (0.044715 * slope)))


def clamp(x: Value, low: Operand | None, high: Operand | None) -> Value:
    for bound, limited in ((low, at_least), (high, at_most)):
        if bound is not None:
            x, bound = alike(x, bound)
            x = where(bound >= -math.inf, limited(x, bound), bound)  # as in torch, a bound that is NaN gives NaN
    return x


ELEMENTWISE: dict[Op, Callable[..., Value]] = {
    ops.add: operator.add,
    sub: operator.sub,
    ops.mul: operator.mul,
    truediv: operator.truediv,
    ops.clamp: clamp,
    ops.gelu: gelu,
    ops.gelu_tanh: gelu_tanh,
    ops.quick_gelu: lambda x: _times_sigmoid(x, x * (-QUICK_GELU_SLOPE * LOG2_E)),
    ops.relu: lambda x: at_least(x, 0),
    ops.sigmoid: sigmoid,
    ops.silu: lambda x: _times_sigmoid(x, x * -LOG2_E),
}
