"""Whisper's encoder, which several audio LMs reuse."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmproj.builders.builder import Builder, Weights
from mmproj.builders.layers import (
    Block,
    activation,
    ceil_div,
    gelu,
    layer_norm,
    plain_mlp,
    self_attention,
)
from mmproj.builders.layers.mel import HOP, centred_log_mel
from mmproj.hir import Node, Op, ops
from mmproj.spec.config import Settings
from mmproj.spec.stock import Stock


class Speech(NamedTuple):
    width: int
    hidden: int
    depth: int
    heads: int
    bands: int
    steps: int
    """The positions in one window."""
    act: Op

    @staticmethod
    def read(settings: Settings, *, width: int, depth: int, heads: int, bands: int = 128) -> "Speech":
        """The keywords are the family's defaults. Each size has two spellings."""

        def size(key: str, other_key: str, default: int) -> int:
            return settings.positive(key, settings.positive(other_key, default))

        return Speech(
            size("d_model", "hidden_size", width),
            size("encoder_ffn_dim", "intermediate_size", 4 * width),
            size("encoder_layers", "num_hidden_layers", depth),
            size("encoder_attention_heads", "num_attention_heads", heads),
            settings.positive("num_mel_bins", bands),
            settings.positive("max_source_positions", 1500),
            activation(settings, "activation_function", "gelu"),
        )

    @property
    def window(self) -> int:
        """The samples in one window."""
        return self.steps * 2 * HOP

    def declared(self, g: Builder) -> "Speech":
        """This tower, once the builder knows its settings."""
        g.depends_on(heads=self.heads, act=self.act.name)
        return self

    def one_window(self, g: Builder, lengths: Node) -> Node:
        """A 1 for each item, once it is known to fit a window."""
        fits = g.guard(lengths <= self.window, f"a window holds {self.window} samples; cut longer clips into windows")
        return ceil_div(lengths, self.window).after(fits)

    def convolved(self, mel: Node, w: Weights, steps: Node) -> Node:
        return self._conv(self._conv(mel, w["conv1"], mel.lengths, hop=1), w["conv2"], steps, hop=2)

    def stem(self, mel: Node, w: Weights, steps: Node) -> Node:
        table = w["embed_positions.weight"](self.steps, self.width)
        return self.convolved(mel, w, steps) + ops.take(table, ops.positions(steps))

    def unpadded(self, g: Builder, extractor: Settings, w: Weights) -> Node:
        """The features of a tower that masks a window's padding, which is so never computed, and averages pairs."""
        samples = g.samples()
        span, frames = self.one_window(g, samples.lengths) * self.window, ceil_div(samples.lengths, HOP)
        # The convolutions and the maximum see two frames of the padding, and silence is not zero in a log-mel.
        mel = centred_log_mel(g, extractor, self.bands, samples, span, ops.clamp(frames + 2, high=2 * self.steps))
        x = self.stem(mel, w, ceil_div(frames, 2))
        return g.features(layer_norm(mean_pairs(self.blocks(x, w, x.lengths)), w["layer_norm"]))

    def _conv(self, x: Node, w: Weights, counts: Node, hop: int) -> Node:
        fields = ops.frames(x, x.lengths, counts, size=3, hop=hop, pad=1).reshape(-1, 3 * x.width)
        kernel = w["weight"](self.width, x.width, 3).permute(0, 2, 1).reshape(-1, fields.width)
        return gelu(ops.linear(fields, kernel, w["bias"](self.width)))

    def blocks(self, x: Node, w: Weights, segments: Node, whisper: bool = True) -> Node:
        """A tower that does not descend from Whisper has a bias on its keys."""
        block = Block(
            layer_norm,
            lambda x, w: self_attention(x, w["self_attn"], self.heads, segments, "qvo" if whisper else "qkvo"),
            plain_mlp(self.hidden, self.act, "fc1", "fc2"),
            ("self_attn_layer_norm", "final_layer_norm"),
        )
        x = x.to(torch.float32)  # a few channels of the residual grow huge, and 16 bits would round the rest away
        for number in range(self.depth):
            x = block(x, w["layers"][number])
        return x


def mean_pairs(x: Node) -> Node:
    """The mean of each two rows of an item. An odd last one is dropped."""
    return ops.reduce(ops.frames(x, x.lengths, x.lengths // 2, size=2, hop=2, pad=0), 1, "mean")


class WindowedStock(Stock):
    """For a tower whose extractor would cut a clip at 30 s. It is given one window after another."""

    def encode(self, media: Any, **settings: Any) -> list[Tensor]:
        windows = np.split(media, range(self.processor.n_samples, len(media), self.processor.n_samples))
        return [torch.cat([self.levels(self.inputs([window], **settings))[0] for window in windows])]

    def inputs(self, items: Sequence[Any], **settings: Any) -> Mapping[str, Any]:
        return super().inputs(items, return_attention_mask=True, **settings)

    def levels(self, inputs: Mapping[str, Any]) -> list[Tensor]:
        heard = self.placed(inputs["attention_mask"])[:, ::2].bool()
        return [self.window_rows(self.placed(inputs["input_features"]), heard)]

    def window_rows(self, mel: Tensor, heard: Tensor) -> Tensor:
        """The windows' tokens. `heard` tells which of the tower's positions are not padding."""
        raise NotImplementedError


class MaskedStock(WindowedStock):
    """For a model that takes the windows with their mask, and gives the rows that are not padding."""

    def levels(self, inputs: Mapping[str, Any]) -> list[Tensor]:
        return [self.output({**inputs, "input_features_mask": inputs["attention_mask"]}).pooler_output]
