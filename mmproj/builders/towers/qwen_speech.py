"""The audio tower of Qwen3: three strided convolutions on each second of the mel, then attention within blocks."""

import torch

from mmproj.builders.builder import Builder, Weights
from mmproj.builders.layers import blocks_of, ceil_div, gelu, layer_norm, linear, mlp, rows_of, sinusoids, zero_padded
from mmproj.builders.layers.mel import CONTEXT, HOP, RATE, centred_log_mel
from mmproj.builders.towers.speech import Speech
from mmproj.hir import Node, ops
from mmproj.spec.config import Settings
from mmproj.spec.geometry import Windows


class QwenSpeech:
    def __init__(self, settings: Settings, extractor: Settings, tower: Speech) -> None:
        self.settings, self.extractor, self.tower = settings, extractor, tower
        self.chunk = 2 * settings.positive("n_window", 50)
        """The frames that are convolved together."""
        self.block = settings.positive("n_window_infer", 800) // self.chunk
        """The chunks that attend to each other."""
        extractor.require(n_window=self.chunk // 2)

    def windows(self) -> Windows:
        return Windows(RATE, self.block * self.chunk * HOP, CONTEXT, CONTEXT)

    def tokens(self, g: Builder, w: Weights, projector: tuple[Weights, Weights], least: int, pads: bool = True) -> Node:
        """A clip gets at least `least` samples. Unless it `pads`, one shorter than a chunk is convolved as it is."""
        tower, chunk, clips = self.tower.declared(g), self.chunk, g.excerpts(step=HOP)
        g.depends_on(chunk=chunk, block=self.block, bands=tower.bands, min_length=least)
        # A short clip is padded with silence; the last excerpt of a long one is not.
        is_first = ops.clamp(1 - clips.lead, low=0)
        span = ops.clamp(clips.samples.lengths, low=is_first * least)
        frames = (span - clips.lead - clips.trail) // HOP
        mel = centred_log_mel(g, self.extractor, tower.bands, clips.samples, span, frames, clips.lead)
        x = zero_padded(mel, ceil_div(frames, chunk) * chunk).reshape(-1, chunk, tower.bands, 1)
        heard = None if pads else ops.spread(frames + (1 - is_first) * chunk, x.lengths)
        x = linear(self._stem(x, w, heard), w["conv_out"], tower.width, bias=False)

        steps = x.extent(1)
        x = (x + g.constant("positions", sinusoids(steps, tower.width))).reshape(-1, tower.width)
        x = rows_of(x, frames // chunk * steps + ceil_div(frames % chunk, 8))
        x = tower.blocks(x, w, blocks_of(x.lengths, self.block * steps), whisper=False)
        x = g.features(layer_norm(x, w["ln_post"]))
        return mlp(x, *projector, tower.width, self.settings.positive("output_dim", 3584), tower.act)

    def _stem(self, x: Node, w: Weights, heard: Node | None) -> Node:
        """[chunks, frames, bands, 1] to [chunks, frames / 8, channels * bands / 8]. Past `heard` frames lie zeros."""
        channels = self.settings.positive("downsample_hidden_size", 480)
        for number in range(3):
            if heard is not None and number:
                inside = ops.clamp(heard.reshape(-1, 1) - ops.arange(x.extent(1)) * 2**number, 0, 1)
                x = x * inside.to(torch.float32).reshape(-1, x.extent(1), 1, 1)
            conv = w[f"conv2d{number + 1}"]
            kernel = conv["weight"](channels, x.width, 3, 3).permute(0, 3, 2, 1)
            x = gelu(ops.strided_conv(x, kernel, conv["bias"](channels), pad_steps=1))
        return x.permute(0, 1, 3, 2).reshape(-1, x.extent(1), channels * x.extent(2))
