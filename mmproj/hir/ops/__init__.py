"""The ops. Each is one torch function beside the rule for its fact."""

from mmproj.hir.ops.elementwise import (
    ACTIVATIONS,
    add,
    cast,
    clamp,
    cos,
    delicate,
    eq,
    gelu,
    gelu_tanh,
    log,
    log10,
    mul,
    ones,
    quick_gelu,
    relu,
    sigmoid,
    silu,
    sin,
    softplus,
    sqrt,
)
from mmproj.hir.ops.inputs import Constant, arange, constant, given, guard, media, per_item, sizes, weight, zeros
from mmproj.hir.ops.neural import (
    attention,
    batched_matmul,
    layer_norm,
    linear,
    local_attention,
    matmul,
    power,
    query_attention,
    rms_norm,
    rotate,
    softmax,
    strided_conv,
)
from mmproj.hir.ops.segments import frames, item_max, last_rows, mirror, positions, prepend, spread, starts, trim
from mmproj.hir.ops.shapes import argsort, concat, narrow, permute, reduce, reshape, take

__all__ = [
    "ACTIVATIONS", "Constant", "add", "arange", "argsort", "attention", "batched_matmul", "cast", "clamp", "concat",
    "constant", "cos", "delicate", "eq", "frames", "gelu", "gelu_tanh", "given", "guard", "item_max", "last_rows",
    "layer_norm", "linear", "local_attention", "log", "log10", "matmul", "media", "mirror", "mul", "narrow", "ones",
    "per_item", "permute", "positions", "power", "prepend", "query_attention", "quick_gelu", "reduce", "relu",
    "reshape", "rms_norm", "rotate", "sigmoid", "silu", "sin", "sizes", "softmax", "softplus", "spread", "sqrt",
    "starts", "strided_conv", "take", "trim", "weight", "zeros",
]  # fmt: skip
