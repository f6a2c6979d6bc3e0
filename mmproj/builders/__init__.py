"""From a config to a ProjectionGraph, and to the geometry of its inputs."""

from mmproj.builders.graphs import build_audio_projection_graph, build_graph, build_vision_projection_graph
from mmproj.builders.table import dialect_of, encoder_for, modalities, options_of, with_options

__all__ = [
    "build_audio_projection_graph",
    "build_graph",
    "build_vision_projection_graph",
    "dialect_of",
    "encoder_for",
    "modalities",
    "options_of",
    "with_options",
]
