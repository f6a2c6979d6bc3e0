"""Granite's audio tower: conformer blocks that attend within a few seconds, and guess the letters halfway."""

import math

import torch

from mmproj.builders.builder import Builder, Weights
from mmproj.builders.layers import attend_in_groups, blocks_of, ceil_div, layer_norm, linear, mlp, rows_of, zero_padded
from mmproj.hir import Node, ops
from mmproj.spec.config import Settings


class BlockConformer:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.width, self.depth = settings.positive("hidden_dim", 1024), settings.positive("num_layers", 10)
        self.heads, self.kernel = settings.positive("num_heads", 8), settings.positive("conv_kernel_size", 15)
        self.head = settings.positive("dim_head", max(self.width // self.heads, 1))
        self.block = settings.positive("context_size", 200)
        """The rows that attend to each other."""

    @property
    def reach(self) -> int:
        """How many rows away a change can be felt: each convolution carries it into further blocks."""
        return self.depth * self.block * math.ceil(self.kernel // 2 / self.block) + self.block

    def encode(self, g: Builder, x: Node, w: Weights) -> Node:
        g.depends_on(heads=self.heads, block=self.block)
        x = linear(x, w["input_linear"], self.width).to(torch.float32)
        # Each item's last block is filled up with rows that no query may attend to.
        is_filling = ops.clamp(ops.arange(self.block) + 1 - blocks_of(x.lengths, self.block).reshape(-1, 1), 0, 1)
        mask = (is_filling.to(torch.float32) * -1e9).reshape(-1, 1, 1, self.block)
        for number in range(self.depth):
            layer = w["layers"][number]
            x = x + self._feed_forward(x, layer["ff1"])
            x = x + self._attend(layer_norm(x, layer["attn.pre_norm"]), layer["attn"], mask)
            x = x + self._convolve(layer_norm(x, layer["conv.norm"]), layer["conv"])
            x = layer_norm(x + self._feed_forward(x, layer["ff2"]), layer["post_norm"])
            if number + 1 == self.depth // 2:
                letters = linear(x, w["out"], self.settings.positive("output_dim", 42)).to(torch.float32)
                x = x + linear(ops.softmax(letters), w["out_mid"], self.width)
        return x

    def _feed_forward(self, x: Node, w: Weights) -> Node:
        hidden = self.width * self.settings.positive("feedforward_mult", 4)
        return mlp(layer_norm(x, w["pre_norm"]), w["up_proj"], w["down_proj"], hidden, self.width, ops.silu) * 0.5

    def _attend(self, x: Node, w: Weights, mask: Node) -> Node:
        inner, filled = self.heads * self.head, ceil_div(x.lengths, self.block) * self.block
        both = w["to_kv.weight"](2 * inner, x.width)
        kernels = w["to_q.weight"](inner, x.width), ops.narrow(both, 0, 0, inner), ops.narrow(both, 0, inner, inner)
        q, k, v = (zero_padded(ops.linear(x, kernel, None), filled) for kernel in kernels)
        q, k, v = (each.reshape(-1, self.block, self.heads, self.head) for each in (q, k, v))
        y = attend_in_groups(q, k, v, self._by_distance(q, w["rel_pos_emb.weight"]).to(torch.float32) + mask)
        return linear(rows_of(y, x.lengths), w["to_out"], self.width)

    def _by_distance(self, q: Node, table: Weights) -> Node:
        """[blocks, heads, queries, keys]: each query's product with a learned key for its distance from each row."""
        block, most = self.block, self.settings.positive("max_pos_emb", 512)
        keys = ops.take(table(2 * most + 1, self.head), most + block - ops.arange(2 * block))
        scores = ops.linear(q.permute(0, 2, 1, 3), keys, None).reshape(-1, self.heads, 2 * block**2)
        # Query i wants the columns from block - i on. In lines that are one shorter, those come first.
        skewed = ops.narrow(scores, 2, block, block * (2 * block - 1)).reshape(-1, self.heads, block, 2 * block - 1)
        return ops.narrow(skewed, 3, 0, block)

    def _convolve(self, x: Node, w: Weights) -> Node:
        inner = self.width * self.settings.positive("conv_expansion_factor", 2)
        both = _pointwise(x, w["up_conv"], 2 * inner)
        value, gate = (ops.narrow(both, 1, start, inner).to(torch.float32) for start in (0, inner))
        near = ops.frames(value * ops.sigmoid(gate), x.lengths, x.lengths, self.kernel, hop=1, pad=self.kernel // 2)
        y = ops.reduce(near * w["depth_conv.conv.weight"](inner, 1, self.kernel).permute(1, 2, 0), 1, "sum")
        return _pointwise(ops.silu(_batch_norm(y, w["batch_norm"])), w["down_conv"], self.width)


def _pointwise(x: Node, w: Weights, width: int) -> Node:
    return ops.linear(x, w["weight"](width, x.width, 1).reshape(-1, x.width), w["bias"](width))


def _batch_norm(x: Node, w: Weights) -> Node:
    gain = w["weight"](x.width) / ops.sqrt(w["running_var"](x.width) + 1e-5)
    return x * gain + (w["bias"](x.width) - w["running_mean"](x.width) * gain)
