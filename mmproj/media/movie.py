"""A video stream: its timeline from its packets, and chosen frames by decoding as little as possible."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from mmproj.errors import MediaError
from mmproj.media.container import main_stream, packets
from mmproj.media.pixels import Pixels, check_size, of_array, turned

MAX_FRAMES = 5_000_000


class Movie:
    def __init__(self, container: InputContainer) -> None:
        self._container, self._stream = container, main_stream(container, "video")
        if self._stream is None:
            raise MediaError("not a video: it has no picture track")
        codec = self._stream.codec_context
        check_size(codec.height or 1, codec.width or 1, "its frames are")
        if self._stream.frames > MAX_FRAMES:
            raise MediaError(f"its {self._stream.frames} frames are past the limit of {MAX_FRAMES}; split it")
        codec.thread_type = "AUTO"
        # AVI stores no times, and FFmpeg's stand-ins follow the order of decoding. Its frames are counted instead.
        self._counted = container.format.name == "avi"
        first, end = self._scan()
        self._converter = VideoReformatter()

        aspect = self._stream.sample_aspect_ratio or 1
        self._stored = first.height, max(round(first.width * aspect), 1)
        check_size(*self._stored, "its frames are")
        self._turn = _turn_of(first)
        self.size = self._stored[::-1] if self._turn[0] else self._stored
        self.times, self.duration = self._timeline(end)

    def _scan(self) -> tuple[Any, int]:
        """List the frames that are shown, and the keyframes. Returns the first frame, and when the last one ends."""
        first, shown = None, {}
        self._keys: list[int] = []
        for packet in packets(self._container, self._stream):
            if self._counted:
                packet.pts = packet.dts
            if packet.pts is None:
                raise MediaError("its frames carry no times; convert it to MP4")
            if packet.is_keyframe and not (self._counted and self._keys):
                self._keys.append(packet.pts)
            if not packet.is_discard:  # a cut keeps frames that are needed for decoding, but never shown
                shown[packet.pts] = packet.duration or 0
            if first is None:
                first = next(iter(self._stream.decode(packet)), None)
        if first is None and (first := next(iter(self._stream.decode(None)), None)) is None:
            raise MediaError("it has no frames")
        # Frames before the first that decodes refer to ones that were cut away.
        self._stamps = sorted(stamp for stamp in shown if stamp >= first.pts)
        self._keys.sort()
        return first, self._stamps[-1] + shown[self._stamps[-1]]

    def _timeline(self, end: int) -> tuple[list[float], float]:
        tick, count = self._stream.time_base, len(self._stamps)
        times = (np.array(self._stamps) - self._stamps[0]) * tick.numerator / tick.denominator
        rate = self._stream.guessed_rate or Fraction(25)
        steady = np.arange(count + 1) * rate.denominator / rate.numerator
        # A constant rate is exact where the stamps are rounded, as Matroska's are to milliseconds.
        if (
            count > 1
            and np.abs(times - steady[:-1]).max() <= min(tick, 1e-3)
            and (end - self._stamps[-1]) * tick < 2 / rate
        ):
            return steady[:-1].tolist(), float(steady[-1])
        last = float((end - self._stamps[-1]) * tick) or (times[-1] / (count - 1) if count > 1 else float(1 / rate))
        return times.tolist(), float(times[-1] + last)

    def read(self, indices: Sequence[int]) -> Iterator[Pixels]:
        """The frames at rising indices. Stretches without any are skipped, from keyframe to keyframe."""
        frames: Iterator[Any] = iter(())
        frame, wanted = None, [self._stamps[index] for index in indices]
        self._wanted = set(wanted)
        for stamp in wanted:
            key = max(bisect_right(self._keys, stamp) - 1, 0)
            if frame is None or (self._keys and self._keys[key] > self._fed):
                frames, frame = self._start(key, stamp)
            while frame.pts < stamp:
                if (frame := next(frames, None)) is None:
                    raise MediaError("truncated or damaged: some of its frames do not decode")
            yield self._pixels(frame)

    def _start(self, key: int, stamp: int) -> tuple[Iterator[Any], Any]:
        """Decode from a keyframe. Some formats seek only roughly, so go further back if that was too late."""
        for earlier in dict.fromkeys((key, max(key - 1, 0), 0, -1)):
            self._container.seek(self._keys[earlier] if earlier >= 0 and self._keys else 0, stream=self._stream)
            frames = self._decoded()
            if (frame := next(frames, None)) is not None and frame.pts <= stamp:
                return frames, frame
        raise MediaError("truncated or damaged: some of its frames do not decode")

    def _decoded(self) -> Iterator[Any]:
        codec, counted = self._stream.codec_context, iter(self._stamps)
        self._fed = self._stamps[0]
        """How far the decoder has been fed, which is ahead of its frames. A seek would throw that work away."""
        for packet in self._container.demux(self._stream):
            self._fed = max(self._fed, packet.pts or self._fed)
            if codec.name == "h264" and not self._counted:  # a frame that nothing refers to need not be decoded
                codec.skip_frame = "DEFAULT" if packet.pts in self._wanted else "NONREF"
            for frame in packet.decode():
                frame.pts = next(counted) if self._counted else frame.pts
                yield frame

    def _pixels(self, frame: Any) -> Pixels:
        height, width = self._stored
        has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
        pixels: Any = self._converter.reformat(frame, width, height, "rgba" if has_alpha else "rgb24").to_ndarray()
        return turned(of_array(pixels) if has_alpha else pixels, *self._turn)


def _turn_of(frame: Any) -> tuple[bool, bool, bool]:
    """FFmpeg's display matrix shows (x, y) at (ax + cy, bx + dy). Cameras use it to turn and to mirror."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, False, False
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    return (True, b < 0, c < 0) if abs(b) > abs(a) else (False, d < 0, a < 0)
