"""An item cut into the pieces that a graph takes: tiles, frames or excerpts.

Each modality has two functions over one geometry: one reads the header alone, and one decodes.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from mmproj.errors import MediaError
from mmproj.geometry import Cutter, Sampler, View, Windows
from mmproj.media.audio import AudioSource, Recording, audio_length
from mmproj.media.image import ImageSource, image_size, read_image
from mmproj.media.pixels import check_size
from mmproj.media.resize import Resizer, check_view, render
from mmproj.media.sound import MAX_HOURS
from mmproj.media.video import Footage, VideoSource, check_sampled, open_video, shown_at
from mmproj.threads import ahead

Size = tuple[int, ...]


@dataclass(frozen=True)
class Pieces:
    sizes: list[Size]
    read: Callable[[], Iterable[torch.Tensor]]
    """The pieces' packed pixels or samples. It may be called again."""
    tiles: tuple[int, int] = (0, 0)
    times: tuple[float, ...] = ()
    duration: float = 0.0


def _views(cut: Cutter, size: tuple[int, int]) -> tuple[tuple[View, ...], tuple[int, int]]:
    views, tiles = cut(View(*size))
    for view in views:
        check_view(view)
    return views, tiles


def picture_sizes(size: tuple[int, int], cut: Cutter) -> list[Size]:
    check_size(*size)
    return [view.size for view in _views(cut, size)[0]]


def image_sizes(source: ImageSource, cut: Cutter) -> list[Size]:
    return picture_sizes(image_size(source), cut)


def image_pieces(source: ImageSource, cut: Cutter, resizer: Resizer | None = None) -> Pieces:
    pixels = read_image(source)
    views, tiles = _views(cut, (pixels.shape[0], pixels.shape[1]))
    return Pieces([view.size for view in views], render(pixels, views, resizer), tiles)


def clip_sizes(seconds: float, windows: Windows) -> list[Size]:
    if not 0 < seconds <= MAX_HOURS * 3600:
        raise MediaError(f"a clip lasts more than 0 seconds, and at most {MAX_HOURS} hours")
    return [excerpt.size for excerpt in windows.cut(int(seconds * windows.rate + 0.5))]


def audio_sizes(source: AudioSource, windows: Windows) -> list[Size]:
    return clip_sizes(audio_length(source, windows.rate) / windows.rate, windows)


def audio_pieces(source: AudioSource, windows: Windows) -> Pieces:
    recording = Recording(source, windows.rate)
    excerpts = windows.cut(recording.length)

    def read() -> Iterator[torch.Tensor]:
        return (torch.from_numpy(recording.read(excerpt.start, excerpt.stop)) for excerpt in excerpts)

    return Pieces([excerpt.size for excerpt in excerpts], read, duration=recording.length / windows.rate)


def _sampled(footage: Footage, sampler: Sampler) -> tuple[list[int], View, list[Size]]:
    indices = shown_at(footage, sampler.pick(len(footage.times), footage.duration))
    view = sampler.view(View(*footage.size), len(indices))
    check_view(view)
    check_sampled(len(indices), *view.size, "sample fewer with the option video_num_frames")
    return indices, view, [view.size] * -(-len(indices) // sampler.group)


def video_sizes(source: VideoSource, sampler: Sampler) -> list[Size]:
    with open_video(source) as footage:
        return _sampled(footage, sampler)[2]


def video_pieces(source: VideoSource, sampler: Sampler, resizer: Resizer | None = None) -> Pieces:
    with open_video(source) as footage:
        indices, view, sizes = _sampled(footage, sampler)
        frames = list(ahead(lambda pixels: render(pixels, [view], resizer), footage.read(indices)))
    frames += frames[-1:] * (-len(frames) % sampler.group)

    def read() -> Iterator[torch.Tensor]:
        for first in range(0, len(frames), sampler.group):
            group = [frame()[0] for frame in frames[first : first + sampler.group]]
            yield torch.cat(group) if len(group) > 1 else group[0]

    return Pieces(sizes, read, times=tuple(footage.times[index] for index in indices), duration=footage.duration)


CUTTERS: dict[str, Callable[..., Pieces]] = {"image": image_pieces, "audio": audio_pieces, "video": video_pieces}
