"""From a config to a ProjectionGraph, and to the geometry of its inputs."""

from mmproj.builders.graphs import (
    Built,
    build,
    build_audio_projection_graph,
    build_graph,
    build_join_graph,
    build_vision_projection_graph,
    modules_of,
)
from mmproj.builders.table import (
    among_several,
    dialect_of,
    encoder_for,
    family_of,
    modalities,
    options_of,
    with_options,
)

__all__ = [
    "Built", "among_several", "build", "build_audio_projection_graph", "build_graph", "build_join_graph",
    "build_vision_projection_graph", "dialect_of", "encoder_for", "family_of", "modalities", "modules_of",
    "options_of", "with_options",
]  # fmt: skip
