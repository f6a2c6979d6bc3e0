"""No tower at all: raw patches or frames, for a projector of your own to stand on."""

from mmproj.builders.builder import Builder
from mmproj.builders.family import Encoder, Family
from mmproj.builders.layers import ceil_div
from mmproj.builders.layers.patches import Patches
from mmproj.hir import Node, ops
from mmproj.spec.config import Config
from mmproj.spec.geometry import Cutter, Windows, rule

MODEL_TYPE = "mmproj_raw"


def raw_patches(size: int = 224, patch: int = 16) -> Config:
    """Pictures stretched to a square, as patches of values from -1 to 1.

    Args:
        size: The side of the square, in pixels.
        patch: The side of a patch.
    """
    return Config.of(
        {"config.json": {"model_type": MODEL_TYPE, "vision_config": {"image_size": size, "patch_size": patch}}}
    )


def raw_frames(frame: int = 640, rate: int = 16_000) -> Config:
    """Clips as frames of samples, in windows of 750 frames.

    Args:
        frame: The samples in one.
        rate: Samples a second.
    """
    return Config.of(
        {"config.json": {"model_type": MODEL_TYPE, "audio_config": {"frame": frame, "sampling_rate": rate}}}
    )


def vision(config: Config, g: Builder) -> Node:
    patches = Patches(g, config.model.section("vision_config").positive("patch_size", 16))
    return g.tokens(g.features(patches.pixels(config.image), patches.grid), patches.grid)


def cutter(config: Config) -> Cutter:
    side = config.model.section("vision_config").positive("image_size", 224)
    stated = rule("stretch", side=side, kept=side, filter="bicubic")
    return Cutter.whole(lambda picture: picture.resize(side, side, "bicubic"), {"side": side}, stated)


def audio(config: Config, g: Builder) -> Node:
    samples, frame = g.samples(), config.model.section("audio_config").positive("frame", 640)
    return g.features(ops.frames(samples, samples.lengths, ceil_div(samples.lengths, frame), frame, frame, 0))


def windows(config: Config) -> Windows:
    settings = config.model.section("audio_config")
    return Windows(settings.positive("sampling_rate", 16_000), 750 * settings.positive("frame", 640))


FAMILY = Family(
    (MODEL_TYPE,), image=Encoder(vision, cutter, "vision_config"), audio=Encoder(audio, windows, "audio_config")
)
