"""A model's graphs described from its config alone, and sample inputs to probe them with."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmproj import builders
from mmproj.hir import Size
from mmproj.media import pieces
from mmproj.media.source import blaming, name_of
from mmproj.spec.config import Config, Modality
from mmproj.spec.geometry import View

_EXAMPLES: dict[Modality, str] = {"image": "a 640x480 picture", "video": "10 s of 640x480 at 24 fps", "audio": "10 s"}


def example_sizes(config: Config, modality: Modality) -> list[Size]:
    geometry = builders.encoder_for(config, modality).geometry(config)
    if modality == "video":
        count = len(geometry.pick(240, 10.0))
        return [geometry.view(View(480, 640), count).size] * -(-count // geometry.group)
    return (
        pieces.picture_outline((480, 640), geometry) if modality == "image" else pieces.clip_outline(10, geometry)
    ).sizes


def graph_inputs(config: Config, modality: Modality, source: Any = None) -> tuple[Tensor, list[Size]]:
    """The media and sizes that a bound graph takes for a source. Without one, for a piece of noise."""
    if source is None:
        sizes, noise = example_sizes(config, modality)[:1], np.random.default_rng(0)
        hir = builders.build_graph(config, modality).hir
        shape = hir.extents(hir.media.shape, sizes)
        values = noise.uniform(-0.3, 0.3, shape) if modality == "audio" else noise.integers(0, 256, shape)
        return torch.from_numpy(values).to(hir.media.dtype), sizes
    with blaming(name_of(source)):
        cut = pieces.CUTTERS[modality](source, builders.encoder_for(config, modality).geometry(config))
    return torch.cat(list(cut.read())), cut.sizes


def summary(config: Config, modality: Modality) -> str:
    graph = builders.build_graph(config, modality)
    hir, keys = graph.hir, graph.input_keys
    lines = [
        f"{config.model_type}, {modality}: {len(hir.nodes):,} nodes",
        f"  input       {keys[0]}: {hir.media.fact}",
        *(f"  output      {name}: {node.fact}" for name, node in hir.outputs.items()),
        f"  input_keys  {len(keys):,}: {', '.join(keys[:3])}, ...",
        f"  parameters  {sum(map(math.prod, hir.weights.values())):,}",
    ]
    sizes = example_sizes(config, modality)
    cost = f"{hir.tokens(sizes):,} tokens, {hir.flops(sizes) / 1e9:,.1f} GFLOP"
    return "\n".join([*lines, f"  example     {_EXAMPLES[modality]}: {cost}"])
