"""The ops. Each is one torch function beside the rule for its fact."""

from mmproj.hir.ops.elementwise import ACTIVATIONS, add, cast, clamp, cos, eq, log, log10, sin, softplus, sqrt
from mmproj.hir.ops.inputs import Constant, arange, constant, guard, media, per_item, sizes, weight
from mmproj.hir.ops.neural import attention, layer_norm, linear, local_attention, matmul, power, rms_norm, rotate
from mmproj.hir.ops.segments import frames, item_max, mirror, positions, spread, starts
from mmproj.hir.ops.shapes import argsort, concat, narrow, permute, reduce, reshape, take, unfold

__all__ = [
    "ACTIVATIONS", "Constant", "add", "arange", "argsort", "attention", "cast", "clamp", "concat", "constant", "cos",
    "eq", "frames", "guard", "item_max", "layer_norm", "linear", "local_attention", "log", "log10", "matmul", "media",
    "mirror", "narrow", "per_item", "permute", "positions", "power", "reduce", "reshape", "rms_norm", "rotate", "sin",
    "sizes", "softplus", "spread", "sqrt", "starts", "take", "unfold", "weight",
]  # fmt: skip
