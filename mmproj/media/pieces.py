"""An item cut into the pieces that a graph takes: tiles, frames or excerpts.

Each modality has two functions over one geometry: one reads the header alone, and one decodes.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from mmproj.errors import MediaError
from mmproj.media.audio.decoders import MAX_HOURS
from mmproj.media.audio.reading import AudioSource, SpooledAudio, audio_length
from mmproj.media.image.pixels import check_size
from mmproj.media.image.reading import Drawn, ImageSource, image_size, read_sized
from mmproj.media.image.resize import Resizer, check_view, render, source_size
from mmproj.media.video.reading import OpenVideo, Sampled, VideoSource, check_sampled, open_video, shown_at
from mmproj.plumbing.threads import ahead, reserve
from mmproj.spec.geometry import Cut, Cutter, PieceRole, Sampler, View, Windows

Size = tuple[int, ...]

MAX_TOKENS = 262_144
"""For one picture or video: the longest context of any LM that we feed."""
_FEATURES_TO_A_TOKEN = 16


@dataclass(frozen=True)
class CutItem:
    """An item's pieces, and what else its embedding will say of it."""

    sizes: list[Size]
    """Each piece's row of a graph's sizes."""
    roles: Sequence[PieceRole] = ()
    original: tuple[int, int] | None = None
    """The picture's own height and width."""
    arrangement: tuple[int, ...] = ()
    """What a join is told: a cut's own numbers, or a video's count of pieces."""
    tiles: tuple[int, int] = (0, 0)
    times: tuple[float, ...] = ()
    duration: float = 0.0
    read: Callable[[], Iterable[torch.Tensor]] = tuple
    """The pieces' packed pixels or samples. It may be called again. An outline, from the header, has none."""


def check_tokens(modality: str, tokens: int, features: bool) -> None:
    """A small file can stand for more than any LM takes, or any machine holds. Audio is limited by its hours."""
    if modality != "audio" and tokens > (most := MAX_TOKENS * (_FEATURES_TO_A_TOKEN if features else 1)):
        way_out = "cut it, or load the model with fewer frames or pixels, as with video_num_frames or max_pixels"
        raise MediaError(f"it would give {tokens:,} tokens, past the limit of {most:,}; {way_out}")


def _cut(cut_of: Callable[[View], Cut], size: tuple[int, int]) -> tuple[list[View], CutItem]:
    check_size(*size)
    cut = cut_of(View(*size))
    views = cut.pieces
    roles = [role for role, alike in cut.views.items() for _ in alike]
    for view in views:
        check_view(view)
    return views, CutItem([view.size for view in views], roles, size, cut.arrangement, cut.tiles)


def picture_outline(size: tuple[int, int], cutter: Cutter) -> CutItem:
    return _cut(cutter.cut, size)[1]


def image_outline(source: ImageSource, cutter: Cutter) -> CutItem:
    return picture_outline(image_size(source), cutter)


def read_picture(source: ImageSource, cutter: Cutter) -> Drawn:
    """A PDF is drawn at the size to which the cutter would first resize it."""
    return read_sized(source, lambda size: source_size(_cut(cutter.cut, size)[0]))


def image_pieces(
    source: ImageSource, cutter: Cutter, admit: Callable[[CutItem], object] = id, resizer: Resizer | None = None
) -> CutItem:
    pixels, size = read_picture(source, cutter)
    views, outline = _cut(cutter.cut, size)
    admit(outline)
    return replace(outline, read=render(pixels, views, resizer))


def clip_outline(seconds: float, windows: Windows) -> CutItem:
    if not 0 < seconds <= MAX_HOURS * 3600:
        raise MediaError(f"a clip lasts more than 0 seconds, and at most {MAX_HOURS} hours")
    return CutItem([excerpt.size for excerpt in windows.cut(int(seconds * windows.rate + 0.5))], duration=seconds)


def audio_outline(source: AudioSource, windows: Windows) -> CutItem:
    return clip_outline(audio_length(source, windows.rate) / windows.rate, windows)


def audio_pieces(source: AudioSource, windows: Windows) -> CutItem:
    audio = SpooledAudio(source, windows.rate)
    excerpts = windows.cut(audio.length)

    def read() -> Iterator[torch.Tensor]:
        return (torch.from_numpy(audio.read(excerpt.start, excerpt.stop)) for excerpt in excerpts)

    return CutItem([excerpt.size for excerpt in excerpts], duration=audio.length / windows.rate, read=read)


def _sampled(source: VideoSource, video: OpenVideo, sampler: Sampler) -> tuple[list[int], list[View], CutItem]:
    count, group = len(video.times), sampler.group
    indices = shown_at(video, range(count) if isinstance(source, Sampled) else sampler.pick(count, video.duration))
    views, one = _cut(partial(sampler.cut, len(indices)), video.size)
    groups = [min(group, len(indices) - first) for first in range(0, len(indices), group)]
    sizes: list[Size] = [
        (frames * view.height, view.width, frames) if sampler.stacked else view.size
        for frames in groups
        for view in views
    ]
    times = tuple(video.times[index] for index in indices)
    return (
        indices,
        views,
        CutItem(sizes, [*one.roles] * len(groups), video.size, (len(sizes),), one.tiles, times, video.duration),
    )


def video_outline(source: VideoSource, sampler: Sampler) -> CutItem:
    with open_video(source) as video:
        return _sampled(source, video, sampler)[2]


def video_pieces(
    source: VideoSource, sampler: Sampler, admit: Callable[[CutItem], object] = id, resizer: Resizer | None = None
) -> CutItem:
    """`admit` may refuse the outline, before any frame is converted."""
    with open_video(source) as video:
        indices, views, outline = _sampled(source, video, sampler)
        admit(outline)
        check_sampled(len(indices) * len(views), *views[-1].size, "sample fewer with the option video_num_frames")
        reserve(3 * len(indices) * sum(math.prod(view.size) for view in views))
        frames = list(ahead(lambda pixels: render(pixels, views, resizer), video.read(indices)))
    frames += [] if sampler.stacked else frames[-1:] * (-len(frames) % sampler.group)

    def read() -> Iterator[torch.Tensor]:
        for first in range(0, len(frames), sampler.group):
            for group in zip(*(frame() for frame in frames[first : first + sampler.group]), strict=True):
                yield torch.cat(group) if len(group) > 1 else group[0]

    return replace(outline, read=read)


OUTLINERS: dict[str, Callable[..., CutItem]] = {"image": image_outline, "audio": audio_outline, "video": video_outline}
CUTTERS: dict[str, Callable[..., CutItem]] = {"image": image_pieces, "audio": audio_pieces, "video": video_pieces}
