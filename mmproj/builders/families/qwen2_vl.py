"""Qwen2-VL, and Qwen2.5-VL, whose blocks are gated and mostly attend within windows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mmproj.builders.builder import Builder, Weights
from mmproj.builders.family import Encoder, Family
from mmproj.builders.grid_handoff import QwenHandoff
from mmproj.builders.layers import Block, activation, gated_mlp, gelu, layer_norm, mlp, plain_mlp, rms_norm
from mmproj.builders.layers.patches import CLIP_MEAN, CLIP_STD
from mmproj.builders.towers.qwen_vit import AREA_OPTIONS, VIDEO_OPTIONS, Projector, QwenVit, placeholders
from mmproj.hir import Node
from mmproj.spec.config import Config
from mmproj.spec.dialect import Dialect, Speller
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Cutter, Rule, Sampler, evenly, rule

_tower = partial(QwenVit, default_patch=14)


def qwen2(config: Config, g: Builder, video: bool = False) -> Node:
    tower, w = _tower(config, video), g.weights("visual")
    settings, patches = tower.settings, tower.patches(g)
    width, act = settings.positive("embed_dim", 1280), activation(settings, "hidden_act", "quick_gelu")
    hidden = int(width * settings.positive("mlp_ratio", 4.0))
    g.depends_on(act=act.name)

    x = tower.embed(patches, w, width, CLIP_MEAN, CLIP_STD, bias=False)
    block = Block(partial(layer_norm, eps=1e-6), tower.attention(patches, x.lengths), plain_mlp(hidden, act))
    for number in range(settings.positive("depth", 32)):
        x = block(x, w["blocks"][number])
    g.features(patches.in_picture_order(x), patches.grid)

    x = tower.merged(layer_norm(x, w["merger.ln_q"], 1e-6))
    x = mlp(x, w["merger.mlp.0"], w["merger.mlp.2"], x.width, settings.positive("hidden_size", 3584), gelu)
    return g.tokens(x, patches.block_grid)


def qwen2_5(config: Config, g: Builder, video: bool = False) -> Node:
    return windowed(_tower(config, video), g, g.weights("visual"))


def windowed(tower: QwenVit, g: Builder, w: Weights, project: Projector | None = None) -> Node:
    """Qwen2.5-VL's tower and merger. `project` is as for `QwenVit.attention`."""
    settings = tower.settings
    width, hidden = settings.positive("hidden_size", 3584), settings.positive("intermediate_size", 3420)
    act, full = activation(settings, "hidden_act", "silu"), settings.get("fullatt_block_indexes", (7, 15, 23, 31))
    window = settings.positive("window_size", 112) // tower.merge // tower.patch
    patches = tower.patches(g, window)
    g.depends_on(act=act.name, window=window, full_attention=sorted(set(full)))

    x = tower.embed(patches, w, width, CLIP_MEAN, CLIP_STD, bias=False)
    for number in range(settings.positive("depth", 32)):
        attention = tower.attention(patches, x.lengths if number in full else patches.windows(window), project)
        x = Block(rms_norm, attention, gated_mlp(hidden, act))(x, w["blocks"][number])
    g.features(patches.in_picture_order(x), patches.grid)

    x = patches.in_picture_order(tower.merged(rms_norm(x, w["merger.ln_q"])))
    x = mlp(x, w["merger.mlp.0"], w["merger.mlp.2"], x.width, settings.positive("out_hidden_size", 3584), gelu)
    return g.tokens(x, patches.block_grid)


def cutter(config: Config) -> Cutter:
    return _tower(config, video=False).cutter()


def sampler(config: Config, default_patch: int = 14) -> Sampler:
    tower = QwenVit(config, True, default_patch)
    # The model's makers take 2 frames a second. transformers takes all, and says so in each checkpoint that it saves.
    (fit, area), (frame_count, pace) = tower.fitter(128 * 28**2, 768 * 28**2), tower.frame_count(obeys_file=False)
    if "num_frames" in config.video and config.video.positive("num_frames", 1) % tower.group:
        raise config.video.refusal("num_frames", f"this model takes frames in groups of {tower.group}")

    def pick(frames: int, duration: float) -> Sequence[int]:
        if frame_count is None:
            return range(frames)
        return evenly(int(frame_count(frames, duration) // tower.group) * tower.group or frames, frames)

    rules = rule("grouped"), rule("area", unit=tower.patch * tower.merge)
    return Sampler(pick, lambda frame, count: fit(frame, frame.size, 1), {**area, **pace}, tower.group, rules=rules)


@dataclass(frozen=True)
class _TimedHandoff(QwenHandoff):
    """Qwen2.5-VL places a video's pieces by the seconds that they cover."""

    per_second: float = 4.0

    def _seconds(self, videos: Sequence[Embedding]) -> Tensor:
        return torch.tensor([self.piece_seconds(each) for each in videos], dtype=torch.float32)

    def item_inputs(self, embeddings: Sequence[Embedding]) -> dict[str, Tensor]:
        timing = {"second_per_grid_ts": self._seconds(embeddings)} if embeddings[0].modality == "video" else {}
        return super().item_inputs(embeddings) | timing

    def time_positions(self, embedding: Embedding, pieces: int) -> Tensor:
        step = self.per_second * self._seconds([embedding]) if embedding.modality == "video" else 1
        return (torch.arange(pieces) * step).long()

    @property
    def rule(self) -> Rule:
        return rule("grid", per_second=self.per_second)

    def sglang_images(self, embeddings: Sequence[Embedding]) -> dict[str, Tensor]:
        return {"feature": torch.cat(self.pooled(embeddings)).cpu(), **self.item_inputs(embeddings)}


def dialect(config: Config, spell: Speller) -> Dialect:
    tower = _tower(config, video=False)
    kind: Callable[..., QwenHandoff] = QwenHandoff
    if config.model_type == "qwen2_5_vl":
        kind = partial(_TimedHandoff, per_second=tower.settings.positive("tokens_per_second", 4.0))
    return Dialect(placeholders(config, spell), kind(merge=tower.merge, group=tower.group))


def _family(model_type: str, vision: Callable[..., Node]) -> Family:
    return Family(
        (model_type,),
        image=Encoder(vision, cutter, "vision_config", AREA_OPTIONS),
        video=Encoder(partial(vision, video=True), sampler, "vision_config", VIDEO_OPTIONS),
        dialect=dialect,
        spellings=({"^": "model."},),
    )


QWEN2, QWEN2_5 = _family("qwen2_vl", qwen2), _family("qwen2_5_vl", qwen2_5)
