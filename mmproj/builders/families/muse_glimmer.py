"""Muse Glimmer: a rotary ViT on a picture at its own size, most of whose blocks attend within windows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from mmproj.builders.builder import Builder
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.layers import Block, activation, layer_norm, linear, plain_mlp, rope_theta, self_attention
from mmproj.builders.layers.patches import Patches, resize_filter
from mmproj.builders.layers.resampling import blended, fading
from mmproj.builders.sizing import frame_rate
from mmproj.hir import Node, ops
from mmproj.spec.config import Config, Settings
from mmproj.spec.dialect import Dialect, Phrase, Placeholder, Speller
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Cutter, Rule, Sampler, Sizing, View, rule
from mmproj.spec.handoff import Handoff, LookUp


def _grid(config: Config) -> tuple[int, int, int]:
    """A patch's side, the patches along a token's, and the frames in a piece."""
    size = config.model.section("vision_config").positive
    return size("patch_size", 14), size("merge_size", 2), size("patch_temporal", 2)


def _token_eps(config: Config) -> float:
    """The LM takes rows of norm 1, whether of text or of pictures."""
    return config.model.section("text_config").positive("rms_norm_eps", 1e-5)


def _windowed(settings: Settings) -> list[bool]:
    """For each block, whether it attends within windows."""
    depth, names = settings.positive("num_hidden_layers", 50), ("full_attention", "window_attention")
    kinds = settings.get("layer_types", tuple(names[bool(n % 4) and n < depth] for n in range(1, depth + 1)))
    if len(kinds) != depth or set(kinds) - set(names):
        raise settings.refusal("layer_types", f"it needs {' or '.join(names)} for each of {depth} blocks")
    return [kind == names[1] for kind in kinds]


def _positions(table: Node, patches: Patches, side: int) -> Node:
    """The model samples its table on the picture's transposed grid, and deals the samples out in raster order."""
    rows, columns = patches.each(patches.rows), patches.each(patches.columns)
    place, old = patches.y * columns + patches.x, ops.ones(rows) * side
    taps = fading(place // rows, columns, old), fading(place % rows, rows, old)
    return blended(table, *taps, lambda row, column: row * side + column)


def vision(config: Config, g: Builder, video: bool = False) -> Node:
    settings, (patch, merge, group) = config.model.section("vision_config"), _grid(config)
    width, heads = settings.positive("hidden_size", 1536), settings.positive("num_attention_heads", 16)
    act, eps = activation(settings, "hidden_act", "gelu"), settings.positive("layer_norm_eps", 1e-5)
    side, theta, windowed = settings.positive("pos_emb_height", 32), rope_theta(settings, 1e4), _windowed(settings)
    settings.require(pos_emb_width=side)
    if side % merge:
        raise settings.refusal("pos_emb_height", f"it is a window's side too, so it must be a multiple of {merge}")
    patches, w = Patches(g, patch, merge, group if video else 1, side // merge), g.weights("model.vision_tower")
    g.depends_on(heads=heads, act=act.name, eps=eps, rope_theta=theta, windowed=windowed)

    x = patches.pixels(config.video if video else config.image)
    kernel = w["patch_embedder.patch_embedding.weight"](width, group * 3 * patch**2)
    kernel = kernel.reshape(-1, group, 3, patch**2).permute(0, 1, 3, 2)
    kernel = kernel if video else ops.reduce(kernel, 1, "sum")  # a still stands for equal frames
    table = w["patch_embedder.position_embedding_table.weight"](side**2, width)
    x = layer_norm(ops.linear(x, kernel.reshape(-1, x.width)) + _positions(table, patches, side), w["ln_pre"], eps)
    tables = patches.rotary((patches.x + 1, patches.y + 1), width // heads // 4, theta)

    def block(segments: Node) -> Block:
        attention = partial(self_attention, heads=heads, segments=segments, out="proj", tables=tables)
        feed_forward = plain_mlp(settings.positive("intermediate_size", 8960), act)
        return Block(layer_norm, lambda x, w: attention(x, w["attn"]), feed_forward)

    for number, is_windowed in enumerate(windowed):
        x = block(patches.windows(side // merge) if is_windowed else x.lengths)(x, w["layers"][number])
    x = layer_norm(x, w["ln_post"], eps)
    g.features(patches.in_picture_order(x), patches.grid)
    x = x.reshape(-1, merge**2, width).permute(0, 2, 1).reshape(-1, merge**2 * width)
    return g.tokens(_projected(config, g, patches.in_picture_order(x)), patches.block_grid)


def _projected(config: Config, g: Builder, x: Node) -> Node:
    hidden, act = (
        config.model.positive("projector_hidden_size", 4096),
        activation(config.model, "projector_hidden_act", "gelu"),
    )
    g.depends_on(projector_act=act.name, projector_eps=_token_eps(config))
    for name in ("fc1", "fc2"):
        x = act(linear(x, g.weights("model.vision_adapter")[name], hidden, bias=False))
    x = linear(x, g.weights("model.vision_projection"), lm_width(config, 6656), bias=False)
    return ops.rms_norm(x, _token_eps(config))


def _resizer(config: Config, settings: Settings, key: str, most: int) -> tuple[Callable[[View], View], Sizing, Rule]:
    (patch, merge, group), most, filter = _grid(config), settings.positive(key, most), resize_filter(settings, 1)
    settings.require(patch_size=patch, merge_size=merge, temporal_patch_size=group)
    token = patch * merge

    def view(picture: View) -> View:
        """The whole tokens around its ideal size that keep its shape best. Ties break in a set's order."""
        rows, columns = picture.height / token, picture.width / token
        if rows * columns > most:
            aspect = columns / rows
            rows = (most / aspect) ** 0.5
            columns = rows * aspect
        around = set(product(*((math.floor(side), math.ceil(side)) for side in (rows, columns))))
        fitting = [each for each in around if 0 < math.prod(each) <= most]
        nearest = max(round(rows), 1), max(round(columns), 1)
        best = min(fitting, key=lambda each: abs(each[0] / each[1] - picture.height / picture.width), default=nearest)
        return picture.resize(best[0] * token, best[1] * token, filter)

    return view, {key: most, "filter": filter}, rule("nearest_shape", unit=token, most=most)


def cutter(config: Config) -> Cutter:
    return Cutter.whole(*_resizer(config, config.image, "max_image_tokens", 4096))


def sampler(config: Config) -> Sampler:
    settings = config.video
    view, bounds, view_rule = _resizer(config, settings, "max_video_frame_tokens", 144)
    settings.require(do_sample_frames=True, frame_timestamp_format="Time: {timestamp:.1f}s")
    rate, most, group = settings.positive("fps", 2.0), settings.positive("num_frames", 96), _grid(config)[2]

    def pick(frames: int, duration: float) -> Sequence[int]:
        count = max(min(int(frames * rate / frame_rate(frames, duration)), most, frames) // group, 1) * group
        return torch.linspace(0, frames - 1, min(count, frames), dtype=torch.float32, device="cpu").long().tolist()

    sizing, rules = {**bounds, "fps": rate, "num_frames": most}, (rule("grouped_end_to_end"), view_rule)
    return Sampler(pick, lambda frame, count: view(frame), sizing, group, rules=rules)


@dataclass(frozen=True)
class _Handoff(Handoff):
    eps: float = 1e-5

    def text_embeddings(self, look_up: LookUp, ids: Tensor) -> Tensor:
        rows = look_up(self.tables, ids)
        return F.rms_norm(rows.float(), rows.shape[-1:], eps=self.eps).to(rows.dtype)


def dialect(config: Config, spell: Speller) -> Dialect:
    def video(embedding: Embedding) -> Phrase:
        parts: list[str | int] = []
        for piece, time in zip(embedding.pieces, embedding.times[:: _grid(config)[2]], strict=False):
            parts += ["<|vid_frame_separator|>" if parts else "<|vid_start|>", f"Time: {time:.1f}s", piece.tokens]
        return [*parts, "<|vid_end|>"]

    image = Placeholder(
        token_id(config, "image", 200_092), lambda rows: ["<|image_start|>", len(rows), "<|image_end|>"]
    )
    timed = Placeholder(token_id(config, "video", 200_091), video, rule=rule("muse_video"))
    return Dialect({"image": image, "video": timed}, _Handoff(eps=_token_eps(config)))


FAMILY = Family(
    ("muse_glimmer",),
    image=Encoder(vision, cutter, "vision_config", ("max_image_tokens",)),
    video=Encoder(
        partial(vision, video=True), sampler, "vision_config", ("max_video_frame_tokens", "fps", "num_frames")
    ),
    dialect=dialect,
)
