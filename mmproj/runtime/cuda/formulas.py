"""Row-by-row ops in Triton, on a float32 tile whose lines each hold one last axis. Fused kernels chain them.

Each has its op's name and arguments. Lanes past the width hold anything, so sums leave them out.
"""

import triton
import triton.language as tl


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def sub(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a - b


@triton.jit
def mul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Unlike `tl.maximum`, a comparison lets NaN through, so that it is reported."""
    if low is not None:
        x = tl.where(x < low, low, x)
    if high is not None:
        x = tl.where(x > high, high, x)
    return x


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def quick_gelu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x * 1.702)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return x * 0.5 * (1 + tl.erf(x * 0.7071067811865476))


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    """(1 + tanh(u)) / 2 is sigmoid(2u)."""
    return x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def rms_norm(x: tl.tensor, eps: tl.tensor, weight: tl.tensor, column: tl.tensor, width: tl.constexpr) -> tl.tensor:
    x *= tl.rsqrt(tl.sum(tl.where(column < width, x * x, 0.0), 1, keep_dims=True) / width + eps)
    if weight is not None:
        x *= weight
    return x


@triton.jit
def layer_norm(
    x: tl.tensor, eps: tl.tensor, weight: tl.tensor, bias: tl.tensor, column: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    """It centres twice, or a flat row would hold the mean's rounding error, which the norm then magnifies."""
    for _ in tl.static_range(2):
        x -= tl.sum(tl.where(column < width, x, 0.0), 1, keep_dims=True) / width
    x = rms_norm(x, eps, weight, column, width)
    if bias is not None:
        x += bias
    return x


@triton.jit
def rotate(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, angles: tl.constexpr, column: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    """The tables come with each lane's own angle."""
    is_first = column % (2 * angles) < angles
    partner = tl.where(column < width, tl.where(is_first, column + angles, column - angles), 0)
    return x * cos + tl.gather(x, tl.broadcast_to(partner, x.shape), 1) * tl.where(is_first, -sin, sin)
