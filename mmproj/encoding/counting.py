"""How many tokens an item will give, from a config alone. The geometry is the one that encoding uses."""

from collections import Counter
from functools import lru_cache
from typing import Any

from mmproj import builders
from mmproj.hir import Module
from mmproj.media import AudioSource, ImageSource, VideoSource, pieces
from mmproj.media.source import blaming, name_of
from mmproj.spec.config import Config, Modality


def count_tokens(
    config: Config,
    *,
    image: ImageSource | None = None,
    audio: AudioSource | None = None,
    video: VideoSource | None = None,
    size: tuple[int, int] | None = None,
    seconds: float | None = None,
    features: bool = False,
) -> int:
    """The tokens of one item: a source, a picture of `size` (height, width), or a clip of `seconds`."""
    given = {"image": image, "audio": audio, "video": video, "size": size, "seconds": seconds}
    if len(named := [(kind, value) for kind, value in given.items() if value is not None]) != 1:
        raise TypeError(f"count_tokens takes exactly one of {', '.join(given)}")
    ((kind, value),) = named
    modality, outline_of = _KINDS[kind]
    hir, geometry = _layout(config, modality, features)
    with blaming(f"{kind}={value!r}" if kind in ("size", "seconds") else name_of(value)):
        sizes = Counter(outline_of(value, geometry).sizes)
        pieces.check_tokens(modality, tokens := sum(hir.tokens([size]) * sizes[size] for size in sizes), features)
    return tokens


@lru_cache(maxsize=16)
def _layout(config: Config, modality: Modality, features: bool) -> tuple[Module, Any]:
    hir = builders.build_graph(config, modality).hir.select(["features" if features else "embeddings"])
    return hir, builders.encoder_for(config, modality).geometry(config)


_KINDS: dict[str, tuple[Modality, Any]] = {
    "image": ("image", pieces.image_outline),
    "size": ("image", pieces.picture_outline),
    "audio": ("audio", pieces.audio_outline),
    "seconds": ("audio", pieces.clip_outline),
    "video": ("video", pieces.video_outline),
}
