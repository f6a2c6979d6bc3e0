"""What `dtype="int8"` means: both sides of each layer's product are rounded to 8 bits. It needs no calibration data.

Weights have a step for each output channel, and activations one for each token. A few channels of either are far
larger than the rest, and would make the step too coarse for those. So both are first turned by the same orthogonal
matrix, which spreads each channel over a block of them, and which cancels in the product.
"""

import hashlib
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from mmproj.hir import Fact, Module, Node, Rewritten, Stage, ops, rewrite
from mmproj.hir.node import Args, op, row_by_row
from mmproj.runtime.cpu.convolutions import as_layer

BLOCK = 128
SIGNS = [(-1) ** byte * BLOCK**-0.5 for byte in hashlib.shake_128().digest(BLOCK)]
"""Fixed, patternless signs that go before the Hadamard matrix. Alone, it would gather a row's mean in one channel."""
TOP = 127
"""The level of a row's largest magnitude."""
TINY = 1e-30
TOLERANCE = 0.03
"""The relative error that rounding to 8 bits can explain, in one op. It is usually about a hundredth."""


def _turn() -> Tensor:
    """The orthogonal matrix that multiplies each block of channels."""
    pair = torch.tensor([[1, 1], [1, -1]], dtype=torch.float32, device="cpu")
    return pair.new_tensor(SIGNS)[:, None] * reduce(torch.kron, [pair] * (BLOCK.bit_length() - 1))


def turned_back(x: Tensor) -> Tensor:
    return (x.unflatten(-1, (-1, BLOCK)) @ _turn().T).flatten(-2)


@op(lambda x: Fact(x.dtype, x.shape), reach=row_by_row)
def rounded(x: Tensor) -> Tensor:
    """x as 8 bits hold it: each row is turned, rounded to a multiple of its step, and turned back."""
    turned = (F.pad(x.float(), (0, -x.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK)) @ _turn()).flatten(-2)
    step = turned.abs().amax(-1, keepdim=True).clamp(min=TINY) / TOP
    return turned_back((turned / step).round() * step)[..., : x.shape[-1]].to(x.dtype)


def _is_layer(node: Node) -> bool:
    return node.op in (ops.linear, ops.strided_conv) and node.stage is Stage.RUN


def _feeding(node: Node) -> set[Node]:
    """The nearest layers whose results reach this node."""
    return {layer for each in node.inputs for layer in ([each] if _is_layer(each) else _feeding(each))}


def _delicate(module: Module, layers: list[Node]) -> set[Node]:
    """The few layers at a tower's two ends whose rounding would cause up to half of its whole error.

    The first reads the media, whose faint detail would drown, and is still faint in the first attention's projections.
    The last ones, from the end of the last block on, have no later layer to make up for their error.
    """
    places = [at for at, node in enumerate(module.nodes) if node.op is ops.attention and node.stage is Stage.RUN]
    if not places:
        return set(layers[:1])
    after_first, after_last = (list(filter(_is_layer, module.nodes[at:])) for at in (places[0], places[-1]))
    return {*layers[:1], *_feeding(module.nodes[places[0]]), *after_first[:1], *after_last[2:]}


def round_products(module: Module) -> Rewritten:
    layers = list(filter(_is_layer, module.nodes))
    chosen = set(layers) - _delicate(module, layers)

    def rule(node: Node, args: Args) -> Node | None:
        if node not in chosen:
            return None
        x, weight, bias = as_layer(*args) if node.op is ops.strided_conv else args
        return ops.linear(rounded(x), rounded(weight), bias)

    return rewrite(module, rule)
