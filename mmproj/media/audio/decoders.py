"""Opening a sound file with the library that reads it best: libsndfile where it can be trusted, or else FFmpeg."""

import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from typing import IO, Any, NamedTuple

import numpy as np
import soundfile
from numpy.typing import NDArray

from mmproj.errors import MediaError
from mmproj.media.source import Nameless, on_disk

MAX_HOURS = 24
BLOCK = 1 << 16
_SHORTEST_DROPOUT = 0.1
"""In seconds. Less is the jitter of a recorder's clock."""

_LOSSLESS = {"WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "CAF", "FLAC", "NIST"}

Blocks = Generator[tuple[NDArray[Any], int], None, None]


class OpenAudio(NamedTuple):
    blocks: Blocks
    """[samples, channels], each with its rate."""
    stated: Callable[[], tuple[int, int] | None]
    """The count of samples and their rate, if they can be known without decoding."""
    skipped: Fraction = Fraction(0)
    """The seconds before the first block."""


def check_length(count: int, rate: int) -> None:
    if count > MAX_HOURS * 3600 * rate:
        raise MediaError(f"it is longer than the limit of {MAX_HOURS} hours; split it")


@contextmanager
def open_audio(file: IO[bytes], earliest: float = 0.0) -> Iterator[OpenAudio]:
    format, count, rate = audio_header(file)
    # FFmpeg misjudges where a short Vorbis stream ends. libsndfile glitches when an MP3 is read in blocks.
    if format in _LOSSLESS or (format == "OGG" and _is_whole(file, count / rate)):
        check_length(count, rate)
        first = min(int(earliest * rate), count - 1) if format in _LOSSLESS else 0
        audio = OpenAudio(_libsndfile_blocks(file, first), lambda: (count, rate), Fraction(first, rate))
    else:
        is_mp3 = format == "MP3"
        audio = OpenAudio(
            _ffmpeg_blocks(file), lambda: (count, rate) if is_mp3 and _is_whole(file, count / rate) else None
        )
    with closing(audio.blocks):
        yield audio


def audio_header(file: IO[bytes]) -> tuple[str | None, int, int]:
    """The format, samples and rate. No format for what is FFmpeg's: one unknown here, no length, or MP3 in a WAV."""
    with suppress(soundfile.SoundFileError), _libsndfile(file) as audio:
        if 0 < audio.frames < 2**62 and (audio.format == "MP3" or not audio.subtype.startswith("MPEG")):
            return audio.format, audio.frames, audio.samplerate
    return None, 0, 0


def _is_whole(file: IO[bytes], seconds: float) -> bool:
    """Whether a header's length is exact, and not a guess, or that of the first of several joined streams."""
    from mmproj.media.container import main_stream, open_container, packets  # FFmpeg is slow to load

    with open_container(file, "audio") as container:
        stream = main_stream(container, "audio")
        durations = [packet.duration or 0 for packet in packets(container, stream)]
        found = sum(durations[:-1]) * stream.time_base  # the last is the one that FFmpeg misjudges
        return abs(found - seconds) < 0.3 and (container.format.name != "mp3" or bool(stream.start_time))


@contextmanager
def _libsndfile(file: IO[bytes]) -> Iterator[soundfile.SoundFile]:
    """A file on disk is read by its descriptor, which spares a Python call for every few kilobytes."""
    raw = on_disk(file)
    place = raw or file
    before = place.tell()
    place.seek(0)
    try:
        with soundfile.SoundFile(os.dup(place.fileno()) if place is raw else Nameless(file)) as audio:
            yield audio
    finally:
        place.seek(before)


def _libsndfile_blocks(file: IO[bytes], first: int) -> Blocks:
    try:
        with _libsndfile(file) as audio:
            dtype = "int16" if audio.subtype == "PCM_16" else "float32"  # numpy converts faster
            count = first  # `tell` fails for codecs that cannot seek
            if first and audio.seekable():
                audio.seek(first)
            elif first:
                for start in range(0, first, BLOCK):
                    audio.read(min(BLOCK, first - start), dtype)
            while len(block := audio.read(BLOCK, dtype, always_2d=True)):
                count += len(block)
                yield block, audio.samplerate
            if count < audio.frames:
                raise MediaError(f"truncated: it holds {count} of {audio.frames} samples")
    except soundfile.SoundFileError as error:
        raise MediaError(f"truncated or damaged ({error})") from error


def _ffmpeg_blocks(file: IO[bytes]) -> Blocks:
    from mmproj.media.container import decoded, longest_gap, main_stream, open_container, picture_start

    with open_container(file, "audio") as container:
        if (stream := main_stream(container, "audio")) is None:
            raise MediaError("not audio: it has no sound track")
        if longest_gap(container) == math.inf:  # elsewhere a jump of the clock would count as length
            check_length(container.duration or 0, 1_000_000)
        for missing, frame in _dropouts(decoded(container, stream), picture_start(container), longest_gap(container)):
            check_length(missing, rate := frame.sample_rate)
            for done in range(0, missing, BLOCK):
                yield np.zeros((min(missing - done, BLOCK), 1), np.int16), rate
            samples = frame.to_ndarray()
            yield samples.T if frame.format.is_planar else samples.reshape(frame.samples, -1), rate


def _dropouts(frames: Iterable[Any], start: float | None, longest: float) -> Iterator[tuple[int, Any]]:
    """Each frame, after the samples of silence that keep it at its time. `start` is when the picture starts."""
    played = ended = start  # by the samples so far, and by the last frame's own time
    for frame in frames:
        time, gap = frame.time, 0.0
        if time is not None and (played is None or ended is None or not -1 < time - ended <= longest):
            played = ended = time  # the clock starts, or starts again
        if played is not None and ended is not None:
            time = ended if time is None else time
            # A clock that runs fast opens no gap between frames, and one that stutters makes up for it.
            gap = gap if (gap := min(time - ended, time - played)) >= _SHORTEST_DROPOUT else 0.0
            length = frame.samples / frame.sample_rate
            played, ended = played + gap + length, time + length
        yield round(gap * frame.sample_rate), frame
