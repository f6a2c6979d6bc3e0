"""Audio files and arrays as mono float32 samples, decoded and resampled a block at a time."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from itertools import groupby
from typing import Any

import numpy as np
import soxr
import torch
from numpy.typing import NDArray

from mmproj.errors import MediaError
from mmproj.media.audio.decoders import BLOCK, Blocks, OpenAudio, check_length, open_audio
from mmproj.media.cells import source_in
from mmproj.media.parts import TimeRange
from mmproj.media.source import File, blaming, is_file, name_of, opened

AudioSource = File | TimeRange | tuple[Any, int] | Mapping[str, Any]
Samples = NDArray[np.float32]

RATES = range(1_000, 1_536_001)
_MAX_CHANNELS = 64
_LOUDEST = 64
"""Floats may overshoot 1. Far beyond that, they are integers that nobody scaled."""


def load_audio(source: AudioSource, rate: int = 16_000) -> Samples:
    """A recording as float32 mono at this rate. Channels are averaged.

    Args:
        source: A path, bytes, a file object or (samples, sample_rate).
        rate: Samples a second.

    Raises:
        MediaError: If it cannot be read, or is past a limit.
    """
    with blaming(name_of(source := source_in(source))):
        return np.concatenate(list(read_audio(source, rate)))


def read_audio(source: AudioSource, rate: int) -> Iterator[Samples]:
    check_rate(rate)
    with _open(source) as audio:
        count = 0
        for block in _resampled(audio.blocks, rate):
            count += len(block)
            check_length(count, rate)
            yield block
        if not count:
            raise MediaError("no samples")


def chunk_as_mono(chunk: Any) -> Samples:
    """A part of a stream, which may be as short as it likes."""
    samples = _channels_last(chunk)
    return _mono(samples) if len(samples) else np.empty(0, np.float32)


def audio_length(source: AudioSource, rate: int) -> int:
    """The samples that `read_audio` gives. A file that states no exact length is decoded to be counted."""
    with _open(source) as audio:
        stated, runs = audio.stated(), groupby(audio.blocks, key=lambda block: block[1])
        counts = [stated] if stated else [(_counted(run, own), own) for own, run in runs]
    for _, own in counts:
        check_rate(own)
    if not (length := sum((2 * count * rate + own) // (2 * own) for count, own in counts)):
        raise MediaError("no samples")
    return length


def _counted(blocks: Iterable[tuple[NDArray[Any], int]], rate: int) -> int:
    count = 0
    for block, _ in blocks:
        check_length(count := count + len(block), rate)
    return count


class SpooledAudio:
    """A clip's samples. A long one lies in a temporary file, so that memory does not grow with it."""

    def __init__(self, source: AudioSource, rate: int) -> None:
        self._spool = tempfile.SpooledTemporaryFile(max_size=16 << 20)  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        for block in read_audio(source, rate):
            self._spool.write(block.data)
        self.length = self._spool.tell() // 4

    def read(self, start: int, stop: int) -> Samples:
        samples = np.empty(stop - start, np.float32)
        self._spool.seek(start * 4)
        self._spool.readinto(samples.data)
        return samples


def _resampled(blocks: Iterator[tuple[NDArray[Any], int]], rate: int) -> Iterator[Samples]:
    for own_rate, run in groupby(blocks, key=lambda block: block[1]):
        check_rate(own_rate)
        mono = (_mono(block) for block, _ in run if len(block))
        if own_rate == rate:
            yield from mono
        else:
            stream = soxr.ResampleStream(own_rate, rate, num_channels=1)
            yield from map(stream.resample_chunk, mono)
            yield stream.resample_chunk(np.empty(0, np.float32), last=True)


def _mono(block: NDArray[Any]) -> Samples:
    mono: Samples = block[:, 0].astype(np.float32)
    for channel in block.T[1:]:  # much faster than a mean over a short last axis
        mono += channel
    if block.dtype.kind != "f":
        mono /= block.shape[1] * 2 ** (8 * block.dtype.itemsize - 1)
        return mono - 1 if block.dtype.kind == "u" else mono
    mono /= block.shape[1]
    if not np.isfinite(peak := np.abs(mono).max()):
        raise MediaError("some samples are not finite")
    if peak > _LOUDEST:
        raise MediaError(f"float samples must be from -1 to 1, and these reach {peak:g}; scale them, or give integers")
    return mono


@contextmanager
def _open(source: object, earliest: float = 0.0) -> Iterator[OpenAudio]:
    """What lies before `earliest` seconds is not wanted, and is passed over if the format can seek."""
    if isinstance(source, Mapping) and {"array", "sampling_rate"} <= source.keys():
        source = source["array"], source["sampling_rate"]
    if isinstance(source, TimeRange):
        with _open(source.source, source.start) as whole:
            yield OpenAudio(_within(source, whole), lambda: None)
    elif isinstance(source, tuple) and len(source) == 2:
        yield _of_array(*source)
    elif is_file(source):
        with opened(source) as file, open_audio(file, earliest) as audio:
            yield audio
    else:
        raise MediaError(
            "give a path, bytes, a file object or (samples, sample_rate), and several as a list; "
            "samples alone have no rate"
        )


def _within(part: TimeRange, whole: OpenAudio) -> Blocks:
    seconds, is_empty = whole.skipped, True
    for block, rate in whole.blocks:
        places = (time * rate + 0.5 - seconds * rate for time in (part.start, part.end))
        first, last = (int(min(max(place, 0), len(block))) for place in places)
        if first < last:
            is_empty = False
            yield block[first:last], rate
        if (seconds := seconds + Fraction(len(block), rate)) >= part.end:
            break
    if is_empty:
        raise part.too_late()


def as_samples(values: Any) -> NDArray[Any] | torch.Tensor:
    """A tensor as it is, and anything else that holds numbers as an array."""
    try:
        return values if isinstance(values, torch.Tensor) else np.asarray(values)
    except ValueError as error:
        raise MediaError(f"its samples make no array: {error}") from error


def _channels_last(values: Any) -> NDArray[Any]:
    samples, layout = as_samples(values), "[samples, channels] for an array"
    shape = list(samples.shape)
    if isinstance(samples, torch.Tensor):
        samples = (samples.float() if samples.is_floating_point() else samples).numpy(force=True).T
        layout = "[channels, samples] for a tensor"
    samples = samples[:, None] if samples.ndim == 1 else samples
    if samples.ndim != 2 or not 0 < samples.shape[1] <= _MAX_CHANNELS:
        raise MediaError(f"samples must be a vector, or {layout}, not {shape}")
    if samples.dtype.kind != "f" and samples.dtype.name not in ("uint8", "int8", "int16", "int32"):
        raise MediaError(f"{samples.dtype} has no known full scale; give floats, int16, int32, int8 or uint8")
    return samples


def _of_array(array: Any, rate: Any) -> OpenAudio:
    check_rate(rate)
    samples = _channels_last(array)
    check_length(len(samples), rate)
    blocks = ((samples[start : start + BLOCK], int(rate)) for start in range(0, len(samples), BLOCK))
    return OpenAudio(blocks, lambda: (len(samples), int(rate)))


def check_rate(rate: Any) -> None:
    if not isinstance(rate, int | float | np.number) or not float(rate).is_integer() or int(rate) not in RATES:
        shown = f"{rate!r}" if np.isscalar(rate) else "an array; the order is (samples, sample_rate)"
        raise MediaError(f"a sample rate must be a whole number from {RATES[0]} to {RATES[-1]} Hz, not {shown}")
