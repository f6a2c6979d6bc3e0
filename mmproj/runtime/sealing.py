"""For torch.compile: ops that loop over items become opaque calls, so that no loop is traced.

Importing this module registers a custom op, which loads the compiler. Plans without `compile` never do.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mmproj.hir import Dim, Module, Node, ops
from mmproj.hir.node import OPS


@torch.library.custom_op("mmproj::opaque", mutates_args=())
def _opaque(name: str, numbers: str, tensors: list[Tensor], shape: Sequence[int]) -> Tensor:
    return OPS[name].run(*tensors, *json.loads(numbers)).contiguous()


@_opaque.register_fake
def _(name: str, numbers: str, tensors: list[Tensor], shape: Sequence[int]) -> Tensor:
    return tensors[0].new_empty(shape)


def _call(name: str, numbers: str, ruler: Tensor | int, factor: int, row: tuple[int, ...], *tensors: Tensor) -> Tensor:
    rows = ruler.shape[0] if isinstance(ruler, Tensor) else ruler
    result: Tensor = _opaque(name, numbers, list(tensors), [rows * factor, *row])
    return result


def sealed_call(module: Module, node: Node) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
    """The function, and the arguments that go before the node's inputs.

    The result's length lies in values on the host, where the compiler cannot see it. So it is given a ruler: a
    value that is just as long.
    """
    rows, *row = node.shape
    ruler: Node | int | None
    if isinstance(rows, Dim):
        ruler, factor = ops.positions(rows.lengths) if rows.lengths else module.sizes, rows.factor
    else:
        ruler, factor = rows, 1
    return _call, (node.op.name, json.dumps(node.args[len(node.inputs) :]), ruler, factor, tuple(row))
