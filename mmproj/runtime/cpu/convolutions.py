"""A strided convolution as a linear layer, which can be rounded to 8 bits and fused like any other."""

import torch.nn.functional as F
from torch import Tensor

from mmproj.hir import Fact, Module, Node, Rewritten, Stage, ops, rewrite
from mmproj.hir.node import Args, op, row_by_row


def _fields_fact(x: Node, pad_steps: int) -> Fact:
    return Fact(x.dtype, (x.shape[0], (x.extent(1) + 2 * pad_steps - 1) // 2, (x.extent(2) + 1) // 2, 9 * x.width))


@op(_fields_fact, reach=row_by_row)
def conv_fields(x: Tensor, pad_steps: int) -> Tensor:
    """For each place of a `strided_conv`'s result, the 3x3 places that it reads."""
    padded = F.pad(x, (0, 0, 1, 1, pad_steps, pad_steps)).flatten(2)
    return padded.unfold(2, 3 * x.shape[-1], 2 * x.shape[-1]).unfold(1, 3, 2).mT.flatten(3)


def as_layer(x: Node, kernel: Node, bias: Node | None, pad_steps: int) -> Args:
    """From a `strided_conv`'s operands, those of the `linear` that gives the same."""
    return conv_fields(x, pad_steps), kernel.reshape(-1, 9 * x.width), bias


def unfold_spectrograms(module: Module) -> Rewritten:
    """A convolution of one channel, as a linear layer. Its fields are small, and oneDNN is slow on it."""

    def rule(node: Node, args: Args) -> Node | None:
        is_chosen = node.op is ops.strided_conv and node.stage is Stage.RUN and node.operand("x").width == 1
        return ops.linear(*as_layer(*args)) if is_chosen else None

    return rewrite(module, rule)
