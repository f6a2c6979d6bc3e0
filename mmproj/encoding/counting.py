"""How many tokens an item will give, from a config alone. The geometry is the one that encoding uses."""

from functools import lru_cache
from typing import Any

from mmproj.encoding.recipe import Recipe
from mmproj.media import AudioSource, ImageSource, VideoSource, pieces
from mmproj.media.cells import source_in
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
    """How many tokens encoding one item gives, exactly. It reads no weights, and of a file mostly the header.

    Args:
        config: From `load_config`, with the options that `load` will be given.
        image: A source, as for `encode_image`. Give just one of this and the next four.
        audio: A source, as for `encode_audio`.
        video: A source, as for `encode_video`.
        size: The height and width of a picture.
        seconds: The length of a clip.
        features: Count the tower's own rows.

    Raises:
        MediaError: If the item cannot be read, or the model cannot take it.
        ConfigError: If the model lacks that modality.

    Example:
        mmproj.count_tokens(mmproj.load_config("openai/whisper-tiny"), seconds=95)
    """
    given = {"image": image, "audio": audio, "video": video, "size": size, "seconds": seconds}
    if len(named := [(kind, source_in(value)) for kind, value in given.items() if value is not None]) != 1:
        raise TypeError(f"count_tokens takes exactly one of {', '.join(given)}")
    ((kind, value),) = named
    modality, outline_of = _KINDS[kind]
    recipe = _recipe(config, modality, features)
    with blaming(f"{kind}={value!r}" if kind in ("size", "seconds") else name_of(value)):
        return recipe.tokens(outline_of(value, recipe.geometry))


_recipe = lru_cache(maxsize=16)(Recipe)
_KINDS: dict[str, tuple[Modality, Any]] = {
    "image": ("image", pieces.image_outline),
    "size": ("image", pieces.picture_outline),
    "audio": ("audio", pieces.audio_outline),
    "seconds": ("audio", pieces.clip_outline),
    "video": ("video", pieces.video_outline),
}
