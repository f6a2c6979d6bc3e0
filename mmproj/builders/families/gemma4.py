"""Gemma 4 with towers: a rotary ViT pooled 3x3, and a conformer. Its geometry serves the unified model too."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmproj.builders.builder import Builder, Weights
from mmproj.builders.families.gemma3 import scaled
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.layers import (
    Block,
    activation,
    attend,
    clipped_linear,
    gated_mlp,
    linear,
    rms_norm,
    rope_theta,
    split_heads,
)
from mmproj.builders.layers.patches import Patches, resize_filter
from mmproj.builders.towers.conformer import Conformer
from mmproj.hir import Node, ops
from mmproj.spec.config import Config, Modality, Settings
from mmproj.spec.dialect import Dialect, Phrase, Placeholder, Speller, clock
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Cutter, Rule, Sampler, Sizing, View, evenly, rule
from mmproj.spec.handoff import Handoff, LookUp
from mmproj.spec.stock import Stock

BUDGETS = (70, 140, 280, 560, 1120)


def vision(config: Config, g: Builder, video: bool = False) -> Node:
    settings, w = config.model.section("vision_config"), g.weights("model.vision_tower")
    width, pool = settings.positive("hidden_size", 768), settings.positive("pooling_kernel_size", 3)
    patches = Patches(g, settings.positive("patch_size", 16), merge=pool)
    table = w["patch_embedder.position_embedding_table"](2, settings.positive("position_embedding_size", 10240), width)

    x = linear(pixels(config, patches, video) * 2 - 1, w["patch_embedder.input_proj"], width, bias=False)
    for axis, place in enumerate((patches.x, patches.y)):
        x = x + patches.lookup(ops.narrow(table, 0, axis, 1).reshape(-1, width), place)
    block = _block(g, settings, patches)
    for number in range(settings.positive("num_hidden_layers", 16)):
        x = block(x, w["encoder.layers"][number])

    # In float32: the scaled values overflow float16.
    x = ops.reduce(x.to(torch.float32).reshape(-1, pool**2, width), 1, "mean") * math.sqrt(width)
    if settings.get("standardize", False):
        x = (x - w["std_bias"](width)) * w["std_scale"](width)
    x = project(config, g, g.features(x, patches.block_grid), settings, "model.embed_vision")
    return g.tokens(x, patches.block_grid)


def _block(g: Builder, settings: Settings, patches: Patches) -> Block:
    """Each half is normed again before it is added."""
    heads, head = settings.positive("num_attention_heads", 12), settings.positive("head_dim", 64)
    hidden, eps = settings.positive("intermediate_size", 3072), settings.positive("rms_norm_eps", 1e-6)
    settings.require(num_key_value_heads=heads)
    layer = partial(clipped_linear, clipped=settings.get("use_clipped_linears", False))
    theta, act = rope_theta(settings, 100.0), activation(settings, "hidden_activation", "gelu_pytorch_tanh")
    g.depends_on(heads=heads, act=act.name, eps=eps, rope_theta=theta)
    norm, tables = partial(rms_norm, eps=eps), patches.rotary((patches.x, patches.y), head // 4, theta, groups=2)

    def attention(x: Node, w: Weights) -> Node:
        q, k, v = (split_heads(layer(x, w["self_attn"][f"{name}_proj"], heads * head), heads) for name in "qkv")
        q = ops.rotate(norm(q, w["self_attn.q_norm"]), *tables)
        k = ops.rotate(norm(k, w["self_attn.k_norm"]), *tables)
        y = layer(attend(q, k, ops.rms_norm(v, eps), x.lengths, scale=1.0), w["self_attn.o_proj"], x.width)
        return norm(y, w["post_attention_layernorm"])

    def feed_forward(x: Node, w: Weights) -> Node:
        return norm(gated_mlp(hidden, act, layer)(x, w), w["post_feedforward_layernorm"])

    return Block(norm, attention, feed_forward, ("input_layernorm", "pre_feedforward_layernorm"))


def audio(config: Config, g: Builder) -> Node:
    x = g.features(Conformer(config).encode(g, g.weights("model.audio_tower")))
    return project(config, g, x, config.model.section("audio_config"), "model.embed_audio")


def pixels(config: Config, patches: Patches, video: bool) -> Node:
    settings = config.video if video else config.image
    return patches.pixels(settings, mean=(0.0, 0.0, 0.0), std=(1.0, 1.0, 1.0), normalize=video)


def project(config: Config, g: Builder, x: Node, settings: Settings, prefix: str) -> Node:
    g.depends_on(eps=(eps := settings.positive("rms_norm_eps", 1e-6)))
    return linear(ops.rms_norm(x, eps), g.weights(prefix)["embedding_projection"], lm_width(config, 2304), bias=False)


def _fitter(config: Config, settings: Settings, default_budget: int) -> tuple[Callable[[View], View], Sizing, Rule]:
    """Scale a picture, up or down, to the most whole tokens within the budget."""
    tower = config.model.section("vision_config")
    patch, pool = tower.positive("patch_size", 16), tower.positive("pooling_kernel_size", 3)
    settings.require(patch_size=patch, pooling_kernel_size=pool)
    budget = settings.choice("max_soft_tokens", default_budget, {budget: budget for budget in BUDGETS})
    token, filter = patch * pool, resize_filter(settings, 3)

    def fit(picture: View) -> View:
        scale = math.sqrt(budget * token**2 / (picture.height * picture.width))
        rows, columns = (math.floor(scale * side / token) for side in picture.size)
        if not rows or not columns:
            strip = min(max(picture.size) // min(picture.size), budget)
            rows, columns = (strip, 1) if rows else (1, strip)
        return picture.resize(rows * token, columns * token, filter)

    return fit, {"max_soft_tokens": budget, "filter": filter}, rule("budget", unit=token)


def cutter(config: Config) -> Cutter:
    return Cutter.whole(*_fitter(config, config.image, 280))


def sampler(config: Config) -> Sampler:
    (fit, sizing, fit_rule), most = _fitter(config, config.video, 70), config.video.positive("num_frames", 32)
    config.video.require(do_sample_frames=True, fps=None)
    sizing, rules = {**sizing, "num_frames": most}, (rule("evenly"), fit_rule)
    return Sampler(lambda frames, _: evenly(most, frames), lambda frame, _: fit(frame), sizing, rules=rules)


@dataclass(frozen=True)
class _Handoff(Handoff):
    per_layer_width: int = 0
    """Of a second table, which feeds every layer. 0 if the LM has none."""
    pad: int = 0

    def channel(self, modality: Modality) -> Modality:
        """transformers takes no audio embeddings. Its image input serves, since the token types tell them apart."""
        return "image" if modality == "audio" else modality

    def token_inputs(self, token_types: Tensor) -> dict[str, Tensor]:
        return {"mm_token_type_ids": token_types}

    def text_embeddings(self, look_up: LookUp, ids: Tensor) -> Tensor:
        return scaled(look_up(self.tables, ids))

    def per_layer_inputs(self, look_up: LookUp, ids: Tensor, is_media: Tensor) -> Tensor | None:
        if not self.per_layer_width:
            return None
        rows = look_up([f"{table}_per_layer" for table in self.tables], ids.masked_fill(is_media, self.pad))
        return scaled(rows.unflatten(1, (-1, self.per_layer_width)))


def dialect(config: Config, spell: Speller) -> Dialect:
    def token(name: str, default: int) -> int:
        return token_id(config, name, default)

    start, end = spell(token("boi", 255_999)), spell(token("eoi", 258_882))

    def audio(clip: Embedding) -> Phrase:
        return [spell(token("boa", 256_000)), len(clip), spell(token("eoa", 258_883))]

    def video(embedding: Embedding) -> Phrase:
        parts: list[str | int] = []
        for time in embedding.times:
            parts += [" ", f"{clock(time)} {start}", len(embedding) // len(embedding.times), end]
        return parts[1:]

    placeholders = {
        "image": Placeholder(token("image", 258_880), lambda image: [start, len(image), end]),
        "video": Placeholder(
            token("video", 258_884), video, marker="<|video|>", rule=rule("gemma4_video", start=start, end=end)
        ),
        "audio": Placeholder(token("audio", 258_881), audio),
    }
    text = config.model.section("text_config")
    per_layer = text.get("hidden_size_per_layer_input", 256) if config.model_type == "gemma4" else 0
    # The model itself writes the first opening tag, to stop and wait for the results. Media follow their result.
    opening, closing, media = r"<\|tool_response>", r"<tool_response\|>", r"<\|(?:image|audio|video)\|>"
    results = re.compile(f"(?<={opening}).*?{closing}(?:{media})*+(?!{opening})", re.DOTALL)
    handoff = _Handoff(per_layer_width=per_layer, pad=text.get("pad_token_id", 0))
    return Dialect(placeholders, handoff, tool_results=results)


class AudioStock(Stock):
    """Its extractor is told not to cut a clip at 30 s, and the rows of its padding are left out."""

    def inputs(self, items: Sequence[Any], **settings: Any) -> Mapping[str, Any]:
        return super().inputs(items, truncation=False, max_length=None, **settings)

    def levels(self, inputs: Mapping[str, Any]) -> list[Tensor]:
        output = self.output(inputs)
        return [output.pooler_output[output.attention_mask]]


FAMILY = Family(
    ("gemma4",),
    image=Encoder(vision, cutter, "vision_config", ("max_soft_tokens",)),
    video=Encoder(partial(vision, video=True), sampler, "vision_config", ("max_soft_tokens", "num_frames")),
    audio=Encoder(audio, lambda config: Conformer(config).windows(), "audio_config", stock=AudioStock),
    dialect=dialect,
)
