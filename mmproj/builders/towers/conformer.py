"""Gemma 4's audio tower: a magnitude mel, two strided convolutions, and causal conformer blocks."""

import math
from functools import partial

import torch

from mmproj.builders.builder import Builder, Weights
from mmproj.builders.layers import (
    activation,
    ceil_div,
    clipped_linear,
    layer_norm,
    linear,
    rms_norm,
    row_numbers,
    sinusoids,
    split_heads,
)
from mmproj.builders.layers.mel import hann, htk_edges, triangles
from mmproj.hir import Node, ops
from mmproj.spec.config import Config
from mmproj.spec.geometry import Windows


class Conformer:
    def __init__(self, config: Config) -> None:
        self.settings = tower = config.model.section("audio_config")
        self.extractor = extractor = config.audio
        self.width, self.depth = tower.positive("hidden_size", 1024), tower.positive("num_hidden_layers", 12)
        self.heads, self.kernel = tower.positive("num_attention_heads", 8), tower.positive("conv_kernel_size", 5)
        self.eps, self.act = tower.positive("rms_norm_eps", 1e-6), activation(tower, "hidden_act", "silu")
        self.layer = partial(clipped_linear, clipped=tower.get("use_clipped_linears", True))
        self.residual_weight, self.cap = tower.get("residual_weight", 0.5), tower.positive("attention_logit_cap", 50.0)
        # A row sees itself and the rows before it: one fewer in all than the setting says.
        self.window = tower.positive("attention_context_left", 13) - 1
        if tower.positive("attention_chunk_size", 12) != self.window:
            raise tower.refusal("attention_chunk_size", "mmproj implements only attention_context_left - 1")
        tower.require(attention_context_right=0, gradient_clipping=1e10)
        extractor.require(preemphasis=0, dither=0, input_scale_factor=1, per_bin_mean=None, per_bin_stddev=None)
        self.rate = extractor.positive("sampling_rate", 16_000)
        self.frame = round(self.rate * extractor.positive("frame_length_ms", 20.0) / 1000)
        self.hop = round(self.rate * extractor.positive("hop_length_ms", 10.0) / 1000)
        self.token = 4 * self.hop

    def windows(self) -> Windows:
        """With all that a token can see as context, excerpts give the same result as one pass."""
        edge = math.ceil(self.frame / self.token)
        context = self.depth * (self.window - 1 + self.kernel - 1) + edge + 1
        return Windows(self.rate, 8 * context * self.token, context * self.token, edge * self.token)

    def encode(self, g: Builder, w: Weights) -> Node:
        g.depends_on(heads=self.heads, act=self.act.name, eps=self.eps, window=self.window)
        g.depends_on(residual_weight=self.residual_weight, attention_logit_cap=self.cap)
        clips = g.excerpts(step=self.token)
        x = self._subsample(self._log_mel(g, clips.samples), w["subsample_conv_projection"])
        distances = g.constant("distances", sinusoids(self.window, self.width))
        for block in (w["layers"][number] for number in range(self.depth)):
            x = self._feed_forward(x, block["feed_forward1"])
            y = self._attend(rms_norm(x, block["norm_pre_attn"]), block["self_attn"], distances)
            x = self._convolve(x + rms_norm(y, block["norm_post_attn"]), block["lconv1d"])
            x = rms_norm(self._feed_forward(x, block["feed_forward2"]), block["norm_out"])
        first = clips.lead // self.token
        own = ops.clamp(x.lengths - first, high=ceil_div(clips.body, self.token))
        x = ops.trim(x, row_numbers(x, own, first))
        return linear(x, w["output_proj"], self.settings.positive("output_proj_dims", 1536))

    def _log_mel(self, g: Builder, samples: Node) -> Node:
        settings, pad = self.extractor, self.frame // 2
        points = 2 ** (math.ceil(math.log2(self.frame)) + settings.get("fft_overdrive", False))
        low, high = settings.get("min_frequency", 0.0), settings.get("max_frequency", 8000.0)
        filters = triangles(htk_edges(settings.positive("feature_size", 128), low, high), points, self.rate)
        floor = settings.get("mel_floor", 1e-3)
        g.depends_on(frame=self.frame, hop=self.hop, points=points, mel=(len(filters.T), low, high, floor))
        # A frame exists only once the sample after its last one does.
        counts = ops.clamp((samples.lengths + pad - self.frame - 1) // self.hop + 1, low=0)
        x = ops.frames(samples, samples.lengths, counts, self.frame, self.hop, pad)
        magnitude = ops.sqrt(ops.power(x * g.constant("hann", hann(self.frame)), points))
        return ops.log(ops.matmul(magnitude, g.constant("mel_filters", filters)) + floor)

    def _subsample(self, mel: Node, w: Weights) -> Node:
        x = mel.reshape(-1, mel.width, 1)
        for number, channels in enumerate(self.settings.get("subsampling_conv_channels", (128, 32))):
            kernel = w[f"layer{number}.conv.weight"](channels, x.width, 3, 3).permute(0, 2, 3, 1)
            x = ops.strided_conv(
                ops.frames(x, x.lengths, ceil_div(x.lengths, 2), size=3, hop=2, pad=1), kernel, None, 0
            )
            x = x.reshape(-1, x.extent(2), channels)
            x = ops.relu(layer_norm(x, w[f"layer{number}.norm"], self.eps, bias=False))
        return linear(x.reshape(-1, x.extent(1) * x.width), w["input_proj_linear"], self.width, bias=False)

    def _feed_forward(self, x: Node, w: Weights) -> Node:
        y = self.act(self.layer(rms_norm(x, w["pre_layer_norm"]), w["ffw_layer_1"], 4 * self.width))
        y = rms_norm(self.layer(y, w["ffw_layer_2"], self.width), w["post_layer_norm"])
        return x + y * self.residual_weight

    def _attend(self, x: Node, w: Weights, distances: Node) -> Node:
        q, k, v = (self.layer(x, w[f"{name}_proj"], self.width).to(torch.float32) for name in "qkv")
        relative = linear(distances, w["relative_k_proj"], self.width, bias=False)
        q, k, v, relative = (split_heads(value, self.heads) for value in (q, k, v, relative))
        q = q * (ops.softplus(w["per_dim_scale"](q.width)) / (math.sqrt(q.width) * math.log(2)))
        y = ops.local_attention(q, k * math.log2(1 + math.e), v, relative, ops.positions(x.lengths), self.cap)
        return self.layer(y.reshape(-1, self.width), w["post"], self.width)

    def _convolve(self, x: Node, w: Weights) -> Node:
        both = self.layer(rms_norm(x, w["pre_layer_norm"], self.eps), w["linear_start"], 2 * self.width)
        value, gate = (ops.narrow(both, 1, start, self.width).to(torch.float32) for start in (0, self.width))
        y = value * ops.sigmoid(gate)
        past = ops.frames(y, y.lengths, y.lengths, size=self.kernel, hop=1, pad=self.kernel - 1)
        taps = w["depthwise_conv1d.weight"](self.width, 1, self.kernel).permute(1, 2, 0)
        y = self.act(rms_norm(ops.reduce(past * taps, 1, "sum"), w["conv_norm"], self.eps))
        return x + self.layer(y, w["linear_end"], self.width)
