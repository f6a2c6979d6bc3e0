"""Gemma 4 unified: no tower. Tiles of pixels and frames of samples are projected straight into the LM."""

from functools import partial

from mmproj.builders.builder import Builder
from mmproj.builders.families.gemma4 import AudioStock, cutter, dialect, pixels, project, sampler
from mmproj.builders.family import Encoder, Family
from mmproj.builders.layers import ceil_div, layer_norm, linear
from mmproj.builders.layers.patches import Patches
from mmproj.hir import Node, ops
from mmproj.spec.config import Config
from mmproj.spec.geometry import Windows


def vision(config: Config, g: Builder, video: bool = False) -> Node:
    settings, w = config.model.section("vision_config"), g.weights("model.vision_embedder")
    width = settings.positive("mm_embed_dim", 3840)
    patches = Patches(g, settings.positive("patch_size", 16) * settings.positive("pooling_kernel_size", 3))
    table = w["pos_embedding"](settings.positive("mm_posemb_size", 1120), 2, width)

    x = layer_norm(pixels(config, patches, video), w["patch_ln1"])
    x = layer_norm(linear(x, w["patch_dense"], width), w["patch_ln2"])
    for axis, place in enumerate((patches.x, patches.y)):
        x = x + patches.lookup(ops.narrow(table, 1, axis, 1).reshape(-1, width), place)
    x = g.features(layer_norm(x, w["pos_norm"]), patches.grid)
    return g.tokens(project(config, g, x, settings, "model.embed_vision"), patches.grid)


def audio(config: Config, g: Builder) -> Node:
    samples, frame = g.samples(), _frame(config)
    x = ops.frames(samples, samples.lengths, ceil_div(samples.lengths, frame), size=frame, hop=frame, pad=0)
    return project(config, g, g.features(x), config.model.section("audio_config"), "model.embed_audio")


def _frame(config: Config) -> int:
    frame = config.model.section("audio_config").positive("audio_embed_dim", 640)
    config.audio.require(audio_samples_per_token=frame)
    return frame


def windows(config: Config) -> Windows:
    # Tokens are independent, so cutting between them changes nothing.
    return Windows(config.audio.positive("sampling_rate", 16_000), length=1024 * _frame(config))


FAMILY = Family(
    ("gemma4_unified",),
    image=Encoder(vision, cutter, "vision_config", ("max_soft_tokens",)),
    video=Encoder(partial(vision, video=True), sampler, "vision_config", ("max_soft_tokens", "num_frames")),
    audio=Encoder(audio, windows, "audio_config", stock=AudioStock),
    dialect=dialect,
    spellings=(
        {"^model.vision_embedder.": "model.embed_vision."},
        {"^model.embed_vision.": "model.embed_vision.multimodal_embedder."},
    ),
)
