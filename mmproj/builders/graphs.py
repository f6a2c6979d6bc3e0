"""From a config to its graphs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from mmproj.builders.builder import Builder
from mmproj.builders.table import encoder_for, family_of, modalities
from mmproj.errors import ConfigError, GraphError
from mmproj.hir import Module, Node, ProjectionGraph, Role, SizesLike
from mmproj.hir.passes.inputs import pin_sizes
from mmproj.hir.passes.peaks import share_peaks
from mmproj.hir.serial import from_json
from mmproj.spec.config import GRAPH_FILE, Config, Modality


class Built(NamedTuple):
    """One modality's graphs."""

    hir: Module
    join: Module | None
    settings: Mapping[str, Any]
    """What they are declared to depend on."""


def modules_of(config: Config) -> list[Module]:
    """Every modality's graph, and its join if it has one."""
    built = (build(config, modality) for modality in modalities(config))
    return [hir for each in built for hir in (each.hir, each.join) if hir is not None]


def build_vision_projection_graph(
    config: Config, sizes: SizesLike | None = None, *, video: bool = False
) -> ProjectionGraph:
    """The graph from resized uint8 pixels to each piece's embeddings. It reads no weights.

    Args:
        config: From `load_config`.
        sizes: Each piece's height and width. With them every shape is a number, and the graph takes pixels alone.
        video: The graph for a video's frames.

    Raises:
        ConfigError: If the model takes no such media, or has a setting that is not implemented.

    Example:
        graph = mmproj.build_vision_projection_graph(config)
        run = mmproj.bind(graph, mmproj.open_checkpoint(name))
        run(*mmproj.graph_inputs(config, "image", "photo.jpg"))
    """
    return build_graph(config, "video" if video else "image", sizes)


def build_audio_projection_graph(config: Config, sizes: SizesLike | None = None) -> ProjectionGraph:
    """The graph from float32 samples, at the model's rate, to embeddings. It reads no weights.

    Args:
        config: From `load_config`.
        sizes: Each piece's length. With them every shape is a number, and the graph takes samples alone.

    Raises:
        ConfigError: If the model takes no audio, or has a setting that is not implemented.
    """
    return build_graph(config, "audio", sizes)


def build_join_graph(config: Config, modality: Modality, sizes: SizesLike | None = None) -> ProjectionGraph | None:
    """The graph from the float32 embeddings of an item's pieces to the item's own, or None if those are the same.

    Args:
        config: From `load_config`.
        modality: "image", "video" or "audio".
        sizes: From `join_sizes`. With them every shape is a number, and the graph takes rows alone.

    Raises:
        ConfigError: If the model takes no such media, or has a setting that is not implemented.

    Example:
        join = mmproj.bind(mmproj.build_join_graph(config, "image"), weights)
        join(rows.float(), mmproj.join_sizes(config, "image", "photo.jpg"))
    """
    join = build(config, modality).join
    return None if join is None else _sized(join, sizes)


def build_graph(config: Config, modality: Modality, sizes: SizesLike | None = None) -> ProjectionGraph:
    """One modality's graph over pieces, for any sizes or for these."""
    return _sized(share_peaks(build(config, modality).hir), sizes)


def _sized(hir: Module, sizes: SizesLike | None) -> ProjectionGraph:
    return ProjectionGraph.of(hir if sizes is None else pin_sizes(hir, sizes).hir)


def build(config: Config, modality: Modality) -> Built:
    """One modality's graphs, or a bundle's own. Raises ConfigError if the config does not describe them."""
    encoder, spellings, g, joining = encoder_for(config, modality), family_of(config).spellings, Builder(), Builder()
    if config.graph is not None:
        return Built(_saved(config, modality), None, {"graph": config.graph["sha256"]})
    with _blaming(f"the sizes in this {config.model_type} config do not fit together"):
        hir = g.module(encoder.build(config, g), spellings)
        join = joining.module(encoder.join(config, joining), spellings) if encoder.join else None
    return Built(hir, join, g.settings | joining.settings)


def with_head(tower: Module, embeddings: Node) -> Module:
    """A model's graph with another main output. If that has a row for each of the features, it keeps their grid."""
    kept = tower.select(tower.named(Role.FEATURES, Role.PEAK, Role.FEATURE_GRID))
    outputs, roles = {tower.main: embeddings, **kept.outputs}, dict(kept.roles)
    if embeddings.shape[0] == tower.outputs[tower.named(Role.FEATURES)[0]].shape[0]:
        for name in tower.named(Role.FEATURE_GRID):
            outputs["grid"], roles["grid"] = tower.outputs[name], Role.GRID
    return replace(tower, outputs=outputs, roles=roles)


def _saved(config: Config, modality: Modality) -> Module:
    with _blaming(GRAPH_FILE):
        hir = from_json(config.graph)
    if modality == "audio" or hir.named(Role.FEATURE_GRID):
        return hir
    # A graph of version 1 states no grid. That of its tower's family holds for it.
    family = build(replace(config, graph=None), modality).hir
    grids = family.select(family.named(Role.FEATURE_GRID))
    tower = replace(hir, outputs={**hir.outputs, **grids.outputs}, roles={**hir.roles, **grids.roles})
    return with_head(tower, hir.output)


@contextmanager
def _blaming(fault: str) -> Iterator[None]:
    try:
        yield
    except GraphError as error:
        raise ConfigError(f"{fault}: {error}") from error
