"""For torch.compile: kernels, and ops that loop over items, become calls that the compiler does not look into.

Importing this module registers a custom op, which loads the compiler. Plans without `compile` never do.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mmproj.hir import Dim, Module, Node, ops
from mmproj.hir.node import OPS

_TENSOR = "tensor"


@torch.library.custom_op("mmproj::opaque", mutates_args=())
def _opaque(name: str, arguments: str, tensors: list[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    remaining = iter(tensors)
    return OPS[name].run(*(next(remaining) if arg == _TENSOR else arg for arg in json.loads(arguments))).contiguous()


@_opaque.register_fake
def _(name: str, arguments: str, tensors: list[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return tensors[0].new_empty(shape, dtype=dtype)


def _call(
    name: str, arguments: str, ruler: Tensor, factor: int, row: tuple[int, ...], dtype: torch.dtype, *tensors: Tensor
) -> Tensor:
    return _opaque(name, arguments, list(tensors), [ruler.shape[0] * factor, *row], dtype)


def opaque_call(module: Module, node: Node) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
    """The function, and the arguments that go before the node's inputs.

    The result's length may lie in values on the host, where the compiler cannot see it. So it is given a ruler:
    a value whose length, times a factor, is the result's.
    """
    rows, *row = node.shape
    ruler: Node | None
    if rows == node.inputs[0].shape[0]:
        ruler, factor = node.inputs[0], 1
    elif isinstance(rows, Dim):
        ruler, factor = ops.positions(rows.lengths) if rows.lengths is not None else module.sizes, rows.factor
    else:
        ruler, factor = ops.arange(1), rows
    arguments = json.dumps([_TENSOR if isinstance(arg, Node) else arg for arg in node.args])
    return _call, (node.op.name, arguments, ruler, factor, tuple(row), node.dtype)
