"""What Qwen's vision towers share: any picture size, rotary attention, and blocks of patches merged into tokens."""

import math
from collections.abc import Callable, Sequence

from mmproj.builders.builder import Builder, Weights
from mmproj.builders.family import token_id
from mmproj.builders.layers import attend, linear, rope_theta, split_heads
from mmproj.builders.layers.blocks import Layer
from mmproj.builders.layers.patches import Colour, Patches
from mmproj.builders.sizing import Fit, area_fitter
from mmproj.hir import Node, ops
from mmproj.spec.config import Config
from mmproj.spec.dialect import Placeholder, Speller
from mmproj.spec.geometry import Cutter, Rule, Sizing, View, rule

AREA_OPTIONS = ("min_pixels", "max_pixels")
VIDEO_OPTIONS = (*AREA_OPTIONS, "fps", "num_frames", "do_sample_frames")

Projector = Callable[[Node, Weights], Sequence[Node]]


class QwenVit:
    def __init__(self, config: Config, video: bool, default_patch: int, default_heads: int = 16) -> None:
        self.settings = tower = config.model.section("vision_config")
        self.processor, self.video = config.video if video else config.image, video
        self.patch, self.merge = tower.positive("patch_size", default_patch), tower.positive("spatial_merge_size", 2)
        self.group, self.heads = tower.positive("temporal_patch_size", 2), tower.positive("num_heads", default_heads)
        tower.require(in_channels=3)
        self.processor.require(patch_size=self.patch, merge_size=self.merge, temporal_patch_size=self.group)

    def patches(self, g: Builder, window: int | None = None) -> Patches:
        g.depends_on(heads=self.heads, rope_theta=rope_theta(self.settings, 1e4))
        return Patches(g, self.patch, self.merge, self.group if self.video else 1, window)

    def embed(self, patches: Patches, w: Weights, width: int, mean: Colour, std: Colour, bias: bool) -> Node:
        pixels, conv = patches.pixels(self.processor, mean, std), w["patch_embed.proj"]
        kernel = conv["weight"](width, 3, self.group, self.patch, self.patch).permute(0, 2, 3, 4, 1)
        if not self.video:  # A still stands for equal frames, so their kernels add up.
            kernel = ops.reduce(kernel, 1, "sum")
        return ops.linear(pixels, kernel.reshape(-1, pixels.width), conv["bias"](width) if bias else None)

    def attention(
        self, patches: Patches, segments: Node, project: Projector | None = None, out_bias: bool = True
    ) -> Layer:
        """`project` gives the heads of q, k and v, for a tower whose own are not those of `packed`."""

        def attention(x: Node, w: Weights) -> Node:
            q, k, v = (project or self.packed)(x, w["attn"])
            tables = patches.rotary((patches.y, patches.x), q.width // 4, rope_theta(self.settings, 1e4))
            return linear(attend(q, k, v, segments, tables=tables), w["attn.proj"], x.width, out_bias)

        return attention

    def packed(self, x: Node, w: Weights, bias: bool = True, key_heads: int | None = None) -> list[Node]:
        """The heads of q, k and v, from one layer."""
        size, shared = x.width // self.heads, key_heads or self.heads
        qkv = linear(x, w["qkv"], (self.heads + 2 * shared) * size, bias)
        parts = (0, self.heads), (self.heads, shared), (self.heads + shared, shared)
        return [split_heads(ops.narrow(qkv, 1, first * size, heads * size), heads) for first, heads in parts]

    def merged(self, x: Node) -> Node:
        return x.reshape(-1, self.merge**2 * x.width)

    def fitter(self, least: int, most: int) -> tuple[Fit, Sizing]:
        self.processor.or_refuse().require(cap_pixels_per_frame=False)
        return area_fitter(self.processor, self.patch * self.merge, least, most)

    def together(self, fit: Fit, frame: View, count: int) -> View:
        """One of `count` frames, where the bounds are on the area of them all."""
        growth = max(self.patch * self.merge / min(frame.size), 1)
        sides = int(frame.height * growth), int(frame.width * growth)
        return fit(frame, sides, math.ceil(count / self.group) * self.group)

    @property
    def together_rule(self) -> Rule:
        return rule("shared_area", unit=self.patch * self.merge, group=self.group)

    def cutter(self) -> Cutter:
        fit, sizing = self.fitter(56**2, 1280 * 28**2)
        return Cutter.whole(
            lambda picture: fit(picture, picture.size, 1), sizing, rule("area", unit=self.patch * self.merge)
        )

    def frame_count(self, obeys_file: bool) -> tuple[Callable[[int, float], float] | None, Sizing]:
        """How many frames to sample from a video, or None for all. Only with `obeys_file` can a checkpoint say all."""
        settings = self.processor
        given = [key for key in ("fps", "num_frames") if key in settings.options]
        if len(given) > 1:
            raise settings.refusal("num_frames", "give either video_fps or video_num_frames")
        if "do_sample_frames" in settings.options:
            if not settings.get("do_sample_frames", True):
                if given:
                    raise settings.refusal(given[0], "it has no effect with video_do_sample_frames=False")
                return None, {"do_sample_frames": False}
        elif obeys_file and not given and "num_frames" not in settings and not settings.get("do_sample_frames", True):
            return None, {"do_sample_frames": False}
        if "num_frames" in settings and given != ["fps"]:
            wanted = settings.positive("num_frames", 1)
            return lambda frames, duration: min(wanted, frames), {"do_sample_frames": True, "num_frames": wanted}
        rate = settings.positive("fps", 2.0)
        least, most = settings.positive("min_frames", 4), settings.positive("max_frames", 768)
        sizing = {"do_sample_frames": True, "fps": rate, "min_frames": least, "max_frames": most}
        return lambda frames, duration: min(max(duration * rate, least), most, frames), sizing


def placeholders(config: Config, spell: Speller, first_id: int = 151_652) -> dict[str, Placeholder]:
    """`first_id` is the default for the token that starts an item. The others follow it."""
    ends = spell(token_id(config, "vision_start", first_id)), spell(token_id(config, "vision_end", first_id + 1))
    return {
        "image": Placeholder(token_id(config, "image", first_id + 3), delimiters=ends),
        "video": Placeholder(token_id(config, "video", first_id + 4), delimiters=ends),
    }
