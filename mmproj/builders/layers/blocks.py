"""The transformer block, and the layers that go into it."""

from collections.abc import Callable
from typing import NamedTuple

from mmproj.builders.builder import Weights
from mmproj.builders.layers.common import linear, mlp
from mmproj.hir import Node, Op, ops

Layer = Callable[[Node, Weights], Node]
"""From a value, and a place in the checkpoint, to the next value."""


class Block(NamedTuple):
    """Attention and then an MLP, each on a normed copy of the rows, and each added to them."""

    norm: Layer
    attention: Layer
    feed_forward: Layer
    norm_names: tuple[str, str] = "norm1", "norm2"

    def __call__(self, x: Node, w: Weights) -> Node:
        for name, layer in zip(self.norm_names, (self.attention, self.feed_forward), strict=True):
            x = x + layer(self.norm(x, w[name]), w)
        return x


def plain_mlp(hidden: int, act: Op, up: str = "mlp.fc1", down: str = "mlp.fc2") -> Layer:
    """A block's two-layer MLP, with the names of its layers."""
    return lambda x, w: mlp(x, w[up], w[down], hidden, x.width, act)


def gated_mlp(
    hidden: int,
    act: Op,
    layer: Callable[[Node, Weights, int], Node] = linear,
    name: str = "mlp",
    limit: float | None = None,
) -> Layer:
    """A block's MLP in which one product, activated, multiplies another. `layer` makes each product.

    With `limit`, the first is held below it, and the other within it on both sides.
    """

    def gated(x: Node, w: Weights) -> Node:
        gate, up = layer(x, w[name]["gate_proj"], hidden), layer(x, w[name]["up_proj"], hidden)
        if limit is not None:
            gate, up = ops.clamp(gate, high=limit), ops.clamp(up, -limit, limit)
        return layer(act(gate) * up, w[name]["down_proj"], x.width)

    return gated
