"""A model's graphs described from its config alone, and sample inputs to probe them with."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmproj import builders
from mmproj.encoding.recipe import Recipe
from mmproj.hir import ProjectionGraph, Size
from mmproj.media import pieces
from mmproj.media.cells import source_in
from mmproj.media.pieces import CutItem
from mmproj.media.source import blaming, name_of
from mmproj.spec.config import Config, Modality

_EXAMPLES: dict[Modality, str] = {"image": "a 640x480 picture", "video": "10 s of 640x480 at 24 fps", "audio": "10 s"}


def _example(config: Config, modality: Modality) -> CutItem:
    geometry = builders.encoder_for(config, modality).geometry(config)
    if modality == "video":
        return pieces.video_outline(([np.zeros((480, 640, 3), np.uint8)] * 240, 24), geometry)
    return pieces.picture_outline((480, 640), geometry) if modality == "image" else pieces.clip_outline(10, geometry)


def graph_inputs(config: Config, modality: Modality, source: Any = None) -> tuple[Tensor, list[Size]]:
    """The media and sizes that a bound graph takes: a source's pieces, resized or resampled, end to end.

    Args:
        config: From `load_config`.
        modality: "image", "video" or "audio".
        source: As for the encode calls. Without one, a piece of noise.

    Raises:
        MediaError: If the source cannot be read, or the model cannot take it.
    """
    if source is None:
        sizes, noise = _example(config, modality).sizes[:1], np.random.default_rng(0)
        hir = builders.build_graph(config, modality).hir
        shape = hir.extents(hir.media.shape, sizes)
        values = noise.uniform(-0.3, 0.3, shape) if modality == "audio" else noise.integers(0, 256, shape)
        return torch.from_numpy(values).to(hir.media.dtype), sizes
    with blaming(name_of(source := source_in(source))):
        cut = pieces.CUTTERS[modality](source, builders.encoder_for(config, modality).geometry(config))
    return torch.cat(list(cut.read())), cut.sizes


def join_sizes(config: Config, modality: Modality, source: Any) -> list[Size]:
    """The sizes that the graph from `build_join_graph` takes for a source. Only its header is read.

    Args:
        config: From `load_config`.
        modality: "image", "video" or "audio".
        source: As for the encode calls.

    Raises:
        MediaError: If the source cannot be read, or the model cannot take it.
    """
    recipe = Recipe(config, modality)
    with blaming(name_of(source := source_in(source))):
        return [recipe.join_size(pieces.OUTLINERS[modality](source, recipe.geometry))]


def summary(config: Config, modality: Modality) -> str:
    """A few lines on one modality's graph: its inputs, outputs and parameters, and the cost of an example.

    Args:
        config: From `load_config`.
        modality: "image", "video" or "audio".

    Raises:
        ConfigError: If the model lacks that modality.
    """
    hir, join, _ = builders.build(config, modality)
    keys, weights = ProjectionGraph.of(hir).input_keys, hir.weights | (join.weights if join else {})
    example = _example(config, modality)
    cost = f"{Recipe(config, modality).tokens(example):,} tokens, {hir.flops(example.sizes) / 1e9:,.1f} GFLOP"
    lines = [
        f"{config.model_type}, {modality}: {len(hir.nodes):,} nodes",
        f"  input       {keys[0]}: {hir.media.fact}",
        *(f"  output      {name}: {node.fact}" for name, node in hir.outputs.items()),
        *([f"  join        {len(join.nodes):,} nodes, once over an item's pieces"] if join else []),
        f"  input_keys  {len(keys):,}: {', '.join(keys[:3])}, ...",
        f"  parameters  {sum(map(math.prod, weights.values())):,}",
        f"  example     {_EXAMPLES[modality]}: {cost}",
    ]
    return "\n".join(lines)
