"""Qwen3-VL, Qwen3.5 and Qwen4: learned positions stretched over the picture. The first also taps blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmproj.builders.builder import Builder, Weights
from mmproj.builders.family import Encoder, Family
from mmproj.builders.grid_handoff import QwenHandoff
from mmproj.builders.layers import Block, activation, gelu, layer_norm, mlp, plain_mlp
from mmproj.builders.layers.patches import CLIP_MEAN, CLIP_STD, HALF, Colour
from mmproj.builders.layers.resampling import neighbours, stretched
from mmproj.builders.towers.qwen_vit import AREA_OPTIONS, VIDEO_OPTIONS, QwenVit, placeholders
from mmproj.hir import Node, Role
from mmproj.spec.config import Config
from mmproj.spec.dialect import Dialect, Phrase, Placeholder, Speller
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Sampler, rule

_tower = partial(QwenVit, default_patch=16)


class Names(NamedTuple):
    """Of a tower, of its list of deepstack mergers, and of each merger's norm and layers."""

    tower: str = "model.visual"
    mergers: str = "deepstack_merger_list"
    norm: str = "norm"
    up: str = "linear_fc1"
    down: str = "linear_fc2"


def vision(config: Config, g: Builder, deepstack: bool, video: bool = False) -> Node:
    tower = _tower(config, video)
    # Stills go through Qwen2-VL's processor, whose defaults fill the gaps in a file. Every published file says 0.5.
    colours = (CLIP_MEAN, CLIP_STD) if tower.processor.published and not video else (HALF, HALF)
    return tapped(tower, g, Names(), colours, deepstack, 2048 if config.model_type in ("qwen4", "qwen4_moe") else 3584)


def tapped(tower: QwenVit, g: Builder, names: Names, colours: tuple[Colour, Colour], deepstack: bool, out: int) -> Node:
    """The tower and its mergers. The mean and deviation in `colours`, and the LM's width `out`, are defaults."""
    settings, patches, w = tower.settings, tower.patches(g), g.weights(names.tower)
    width, hidden = settings.positive("hidden_size", 1152), settings.positive("intermediate_size", 4304)
    act = activation(settings, "hidden_act", "gelu_pytorch_tanh")
    taps = settings.get("deepstack_visual_indexes", (8, 16, 24)) if deepstack else ()
    g.depends_on(act=act.name, deepstack=taps)

    def project(x: Node, w: Weights) -> Node:
        return mlp(x, w[names.up], w[names.down], x.width, settings.positive("out_hidden_size", out), gelu)

    x = tower.embed(patches, w, width, *colours, bias=True)
    table = w["pos_embed.weight"](settings.positive("num_position_embeddings", 2304), width)
    x = x + stretched(table, patches, partial(neighbours, align_corners=True))
    feed_forward = plain_mlp(hidden, act, "mlp.linear_fc1", "mlp.linear_fc2")
    block = Block(partial(layer_norm, eps=1e-6), tower.attention(patches, x.lengths), feed_forward)
    for number in range(settings.positive("depth", 27)):
        x = block(x, w["blocks"][number])
        if number in taps:
            merger = w[names.mergers][taps.index(number)]
            level = project(layer_norm(tower.merged(x), merger[names.norm], 1e-6), merger)
            g.output(f"deepstack.{number}", level, Role.LEVEL)
    g.features(patches.in_picture_order(x), patches.grid)
    x = tower.merged(layer_norm(x, w["merger"][names.norm], 1e-6))
    return g.tokens(project(x, w["merger"]), patches.block_grid)


def sampler(config: Config) -> Sampler:
    tower = _tower(config, video=True)
    (fit, area), (frame_count, pace) = tower.fitter(128 * 32**2, 768 * 32**2), tower.frame_count(obeys_file=True)

    def pick(frames: int, duration: float) -> Sequence[int]:
        count = int(frame_count(frames, duration)) if frame_count else frames
        return [round(index) for index in np.linspace(0, frames - 1, count).tolist()]

    rules = rule("end_to_end"), tower.together_rule
    return Sampler(pick, partial(tower.together, fit), {**area, **pace}, tower.group, rules=rules)


@dataclass(frozen=True)
class _Handoff(QwenHandoff):
    def piece_times(self, video: Embedding) -> list[float]:
        """The middle of each group of frames."""
        times, last = video.times, len(video.times) - 1
        return [(times[at] + times[min(at + self.group - 1, last)]) / 2 for at in range(0, last + 1, self.group)]

    def vllm_facts(self, embedding: Embedding) -> dict[str, Tensor]:
        times = {"timestamps": torch.tensor(self.piece_times(embedding), dtype=torch.float64)}
        return super().vllm_facts(embedding) | (times if embedding.modality == "video" else {})

    def vllm_lead(self, embedding: Embedding) -> int:
        """It finds each piece of a video by its opening delimiter."""
        return int(embedding.modality == "video")

    def vllm_items(self, items: Sequence[Any]) -> dict[str, Any]:
        """Videos differ in their count of times, so those stay a list."""
        times = [item.pop("timestamps") for item in items if "timestamps" in item]
        return super().vllm_items(items) | ({"timestamps": times} if times else {})


def dialect(config: Config, spell: Speller, first_id: int) -> Dialect:
    tower, plain = _tower(config, video=False), placeholders(config, spell, first_id)
    handoff = _Handoff(merge=tower.merge, group=tower.group)
    token, (start, end) = plain["video"].token, plain["video"].delimiters

    def video(embedding: Embedding) -> Phrase:
        times = handoff.piece_times(embedding)
        return [part for time in times for part in (f"<{time:.1f} seconds>{start}", len(embedding) // len(times), end)]

    timed = Placeholder(token, video, marker=start + spell(token) + end, rule=rule("qwen3_video", start=start, end=end))
    return Dialect(plain | {"video": timed}, handoff)


def _family(*model_types: str, deepstack: bool, first_id: int) -> Family:
    still = partial(vision, deepstack=deepstack)
    return Family(
        model_types,
        image=Encoder(still, lambda config: _tower(config, video=False).cutter(), "vision_config", AREA_OPTIONS),
        video=Encoder(partial(still, video=True), sampler, "vision_config", VIDEO_OPTIONS),
        dialect=partial(dialect, first_id=first_id),
    )


QWEN3 = _family("qwen3_vl", "qwen3_vl_moe", deepstack=True, first_id=151_652)
QWEN3_5 = _family("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp", deepstack=False, first_id=248_053)
