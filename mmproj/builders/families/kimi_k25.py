"""Kimi K2.5: a rotary ViT on a picture at its own size. A few frames attend to each other, and are then averaged."""

import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from mmproj.builders.builder import Builder, Weights
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.layers import (
    Block,
    activation,
    attend,
    convolution,
    gelu,
    layer_norm,
    linear,
    mlp,
    paired_heads,
    plain_mlp,
    rope_theta,
    rows_of,
    split_heads,
)
from mmproj.builders.layers.patches import Patches, grid_of, resize_filter
from mmproj.builders.layers.resampling import cubic, stretched
from mmproj.builders.towers.vit import square
from mmproj.hir import Node, ops
from mmproj.spec.config import Config, Settings
from mmproj.spec.dialect import Dialect, Phrase, Placeholder, Speller
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Cutter, Rule, Sampler, Sizing, View, evenly, rule
from mmproj.spec.handoff import Handoff


def _size(config: Config, key: str, published_key: str, default: int) -> int:
    """The published config has other names for the tower's sizes than transformers has."""
    settings = config.model.section("vision_config")
    return settings.positive(key, settings.positive(published_key, default))


def _grid(config: Config) -> tuple[int, int, int]:
    """A patch's side, the patches along a token's, and the most frames in a piece."""
    settings = config.model.section("vision_config")
    frames = _size(config, "pos_emb_time", "init_pos_emb_time", 4)
    return square(settings, "patch_size", 14), square(settings, "merge_kernel_size", 2), frames


def vision(config: Config, g: Builder, video: bool = False) -> Node:
    settings, (patch, merge, most), w = config.model.section("vision_config"), _grid(config), g.weights("vision_tower")
    settings.require(merge_type="sd2_tpool", mm_projector_type="patchmerger", pos_emb_type="divided_fixed")
    settings.require(video_attn_type="spatial_temporal", projector_hidden_act="gelu")
    width, heads = (
        _size(config, "hidden_size", "vt_hidden_size", 1152),
        _size(config, "num_attention_heads", "vt_num_attention_heads", 16),
    )
    side = _size(config, "pos_emb_height", "init_pos_emb_height", 64)
    settings.require(pos_emb_width=side, init_pos_emb_width=side)
    act, theta = activation(settings, "hidden_act", "gelu_pytorch_tanh"), rope_theta(settings, 1e4)
    eps = config.model.positive("projection_layer_norm_eps", settings.positive("projector_ln_eps", 1e-5))
    patches = Patches(g, patch, merge, stacked=video)
    g.depends_on(heads=heads, act=act.name, rope_theta=theta, projector_eps=eps, most_frames=most)

    x = convolution(patches.pixels(config.video if video else config.image), w["patch_embed.proj"], width, patch)
    x = x + stretched(w["patch_embed.pos_emb.weight"](side, side, width).reshape(-1, width), patches, cubic)
    x = x + _times(g, patches, most, width) if video else x
    tables = patches.rotary((patches.x, patches.within_frames()[0]), width // heads // 4, theta, alternating=True)

    def attention(x: Node, w: Weights) -> Node:
        both = w["wqkv.weight"](3 * width, width), w["wqkv.bias"](3 * width)
        q, k, v = ([ops.narrow(each, 0, part * width, width) for each in both] for part in range(3))
        turned = paired_heads(x, q[0], q[1], heads), paired_heads(x, k[0], k[1], heads)
        return linear(attend(*turned, split_heads(ops.linear(x, *v), heads), x.lengths, tables=tables), w["wo"], width)

    feed_forward = plain_mlp(
        _size(config, "intermediate_size", "vt_intermediate_size", 4304), act, "mlp.fc0", "mlp.fc1"
    )
    for number in range(_size(config, "num_hidden_layers", "vt_num_hidden_layers", 27)):
        x = Block(layer_norm, attention, feed_forward, ("norm0", "norm1"))(x, w["encoder.blocks"][number])
    x = layer_norm(x, w["encoder.final_layernorm"])
    g.features(patches.in_picture_order(x), patches.grid)

    x, w = _mean_frame(x, patches, most) if video else x, g.weights("mm_projector")
    x = layer_norm(x, w["pre_norm"], eps).reshape(-1, merge**2 * width)
    grid = grid_of(patches.within_frames()[1] // merge, patches.columns // merge)
    return g.tokens(mlp(x, w["proj.0"], w["proj.2"], x.width, lm_width(config, 7168), gelu), grid)


def _times(g: Builder, patches: Patches, most: int, width: int) -> Node:
    """Sinusoids for the frames of a piece. A frame that is alone gets the first row, of zeros."""
    angles, counts = np.outer(np.arange(most), 1e4 ** -(np.arange(0, width, 2) / width)), patches.counts
    table = g.constant("times", np.pad(np.concatenate([np.sin(angles), np.cos(angles)], 1), ((1, 0), (0, 0))))
    fits = g.guard(ops.eq(counts, ops.clamp(counts, 1, most)), f"a piece holds from 1 to {most} frames")
    whole = g.guard(ops.eq(patches.rows // patches.merge % ops.clamp(counts, low=1), 0), "its frames must be alike")
    frame = patches.y // patches.each(patches.within_frames()[1])
    return ops.take(table, frame + patches.each(ops.clamp(counts - 1, high=1))).after(fits, whole)


def _mean_frame(x: Node, patches: Patches, most: int) -> Node:
    counts, area = patches.counts, patches.merge**2
    each = patches.lengths // (counts * area) * area
    first, *others = (
        rows_of(x, each, ops.clamp(counts - 1, high=frame) * each)
        * ops.spread(ops.clamp(counts - frame, 0, 1).to(torch.float32) / counts.to(torch.float32), each).reshape(-1, 1)
        for frame in range(most)
    )
    return sum(others, first)


def _resizer(
    config: Config, settings: Settings, limit_key: str, most: int
) -> tuple[Callable[[View], View], Sizing, Rule]:
    (patch, merge, frames), published = _grid(config), settings.section("media_proc_cfg")
    settings.require(patch_size=patch, merge_size=merge, temporal_patch_size=frames)
    published.require(image_mean=[0.5] * 3, image_std=[0.5] * 3, fixed_output_tokens=None)
    published.require(in_patch_limit_video=None, max_num_frames_each_video=None, timestamp_mode="hh:mm:ss.fff")
    most, filter = settings.positive("max_patches", published.positive(limit_key, most)), resize_filter(settings, 3)
    across = settings.section("size").positive("max_height", published.positive("patch_limit_on_one_side", 512))
    settings.section("size").require(max_width=across)

    def view(picture: View) -> View:
        count, token = math.prod(max(side // patch, 1) for side in picture.size), patch * merge
        scale = min(1, math.sqrt(most / count), across * patch / max(picture.size))
        height, width = (min(max(int(side * scale), 1), across * patch) for side in picture.size)
        return picture.resize(height, width, filter).pad(
            height + -height % token, width + -width % token, centred=False
        )

    sizing = {"max_patches": most, "patches_across": across, "filter": filter}
    return view, sizing, rule("patch_limit", patch=patch, unit=patch * merge)


def cutter(config: Config) -> Cutter:
    return Cutter.whole(*_resizer(config, config.image, "in_patch_limit", 16_384))


def sampler(config: Config) -> Sampler:
    settings = config.video
    view, bounds, view_rule = _resizer(config, settings, "in_patch_limit_each_frame", 4096)
    settings.require(do_sample_frames=True, num_frames=None)
    rate = settings.positive("fps", settings.section("media_proc_cfg").positive("sample_fps", 2.0))
    return Sampler(
        lambda frames, duration: evenly(max(int(duration * rate), 1), frames),
        lambda frame, count: view(frame),
        {**bounds, "fps": rate},
        _grid(config)[2],
        stacked=True,
        rules=(rule("evenly"), view_rule),
    )


def dialect(config: Config, spell: Speller) -> Dialect:
    opening, end, group = "<|media_begin|>{}<|media_content|>", "<|media_end|>", _grid(config)[2]

    def video(embedding: Embedding) -> Phrase:
        parts: list[str | int] = []
        for piece, seconds in zip(embedding.pieces, embedding.times[::group], strict=False):
            stamp = time.strftime("%H:%M:%S", time.gmtime(seconds)) + f".{int(seconds % 1 * 1000):03}"
            parts += [stamp + opening.format("video"), piece.tokens, end]
        return parts

    image = token_id(config, "image", token_id(config, "media_placeholder", 163_605))
    marker = config.model.get("video_placeholder", "<|kimi_k25_video_placeholder|>")
    placeholders = {
        "image": Placeholder(image, delimiters=(opening.format("image"), end)),
        "video": Placeholder(token_id(config, "video", 163_840), video, marker, rule=rule("kimi_video")),
    }
    return Dialect(placeholders, Handoff())


# transformers' names. It also splits wqkv and reorders its rows, so those tensors have no other name.
_IN_MEMORY = {"norm1": "norm2", "norm0": "norm1", "fc1": "fc2", "fc0": "fc1", ".wo.": ".attn.proj.", ".encoder": ""}
_IN_MEMORY |= {"blocks": "layers", "proj.0": "in_proj", "proj.2": "out_proj", "emb.weight": "emb.position_embeddings"}
_SAVED_AGAIN = {".patch_embed.": ".encoder.patch_embed."}

FAMILY = Family(
    ("kimi_k25",),
    image=Encoder(vision, cutter, "vision_config", ("max_patches",)),
    video=Encoder(partial(vision, video=True), sampler, "vision_config", ("max_patches", "fps")),
    dialect=dialect,
    spellings=(_IN_MEMORY | {"^": "model."}, _SAVED_AGAIN),
)
