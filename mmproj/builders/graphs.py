"""The public graph builders."""

from mmproj.builders.builder import Builder
from mmproj.builders.table import encoder_for, family_of
from mmproj.errors import ConfigError, GraphError
from mmproj.hir import ProjectionGraph, SizesLike
from mmproj.hir.passes.inputs import pin_sizes
from mmproj.hir.serial import from_json
from mmproj.spec.config import GRAPH_FILE, Config, Modality


def build_vision_projection_graph(
    config: Config, sizes: SizesLike | None = None, *, video: bool = False
) -> ProjectionGraph:
    """The graph from resized uint8 pixels to embeddings. `sizes` pins each picture's height and width."""
    return build_graph(config, "video" if video else "image", sizes)


def build_audio_projection_graph(config: Config, sizes: SizesLike | None = None) -> ProjectionGraph:
    """The graph from float32 samples to embeddings. `sizes` pins each clip's length."""
    return build_graph(config, "audio", sizes)


def build_graph(config: Config, modality: Modality, sizes: SizesLike | None = None) -> ProjectionGraph:
    encoder, g = encoder_for(config, modality), Builder()
    try:
        hir = (
            g.module(encoder.build(config, g), family_of(config).spellings)
            if config.graph is None
            else from_json(config.graph)
        )
    except GraphError as error:
        fault = (
            f"the sizes in this {config.model_type} config do not fit together" if config.graph is None else GRAPH_FILE
        )
        raise ConfigError(f"{fault}: {error}") from error
    return ProjectionGraph.of(hir if sizes is None else pin_sizes(hir, sizes).hir)
