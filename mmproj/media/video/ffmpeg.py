"""A video file's frames, through FFmpeg: found by their times where those can be trusted, and else by counting."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import IO, Any

import av
from av.container import InputContainer

from mmproj.errors import MediaError
from mmproj.media.container import longest_gap, main_stream, open_container, packets
from mmproj.media.image.pixels import Pixels, check_frame_count, check_size
from mmproj.media.video.frames import Screen
from mmproj.media.video.timeline import Clock, Stamp

_SEEKABLE = ("asf", "avi", "flv", "matroska", "mov", "mpeg", "mpegts", "mxf", "nut", "ogg")
_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
"""FFmpeg's own decoders for these leave out the transparency that WebM stores beside them."""
_KEPT_PIXELS = 100_000_000
_UNDECODABLE = "truncated or damaged: some of its frames do not decode"


def _decoder(container: InputContainer) -> tuple[Any, Any]:
    """The picture track, and what decodes it."""
    if (stream := main_stream(container, "video")) is None:
        raise MediaError("not a video: it has no picture track")
    decoder = stream.codec_context
    check_size(decoder.height or 1, decoder.width or 1, "its frames are")
    check_frame_count(stream.frames)
    if decoder.name in _WITH_ALPHA and any(key.lower() == "alpha_mode" for key in stream.metadata):
        decoder = av.CodecContext.create(_WITH_ALPHA[decoder.name], "r")
    decoder.thread_type = "AUTO"
    return stream, decoder


class FfmpegVideo:
    def __init__(self, file: IO[bytes], container: InputContainer) -> None:
        self._file, self._container = file, container
        self._stream, self._decoder = _decoder(container)
        stamps, hidden, first = self._scan()
        self._screen = Screen(first, self._stream.sample_aspect_ratio)
        self.size = self._screen.size
        clock = Clock(self._stream.time_base, self._stream.guessed_rate or Fraction(25), longest_gap(container))
        is_seekable = container.format.name.partition(",")[0] in _SEEKABLE and first.pts is not None
        self._by_time = is_seekable and clock.names_each_frame(stamps, self._decoder.has_b_frames)
        if self._by_time:
            # Frames before the first that decodes refer to ones that were cut away.
            shown = [stamp for at, stamp in enumerate(stamps) if at not in hidden and stamp.time >= first.pts]
            self._stamps = sorted(stamp.time for stamp in shown)
        else:
            shown = [stamps[number] for number in self._count_frames()]
        self.times, self.duration = clock.timeline(shown)

    def _scan(self) -> tuple[list[Any], set[int], Any]:
        """Each packet's stamp; the packets that a cut keeps only for decoding others; and the first frame."""
        first, hidden, rows = None, set[int](), list[tuple[int, int | None, int | None, int]]()
        recording, latest, decoded_last = 0, None, None
        self._keys: list[int] = []
        for number, packet in enumerate(packets(self._container, self._stream)):
            check_frame_count(number + 1)
            # Times of decoding only rise, and a keyframe is shown after all that was decoded before it.
            if _is_before(packet.dts, decoded_last) or (packet.is_keyframe and _is_before(packet.pts, latest)):
                recording, latest = recording + 1, None
            decoded_last = packet.dts
            latest = packet.pts if latest is None or _is_before(latest, packet.pts) else latest
            rows.append((recording, packet.pts, packet.dts, packet.duration or 0))
            if packet.is_keyframe:
                self._keys.append(packet.pts)
            if packet.is_discard:
                hidden.add(number)
            if first is None:
                first = next(iter(self._decoder.decode(packet)), None)
        if first is None and (first := next(iter(self._decoder.decode(None)), None)) is None:
            raise MediaError("it has no frames")
        if packet.is_corrupt and longest_gap(self._container) == math.inf:  # a broadcast may stop anywhere
            raise MediaError("truncated: the file ends within a frame")
        # AVI stores no times of showing, and FFmpeg's stand-ins are guesses.
        if (self._container.format.name == "avi" and self._decoder.has_b_frames) or any(row[1] is None for row in rows):
            first.pts, is_timed = None, all(row[2] is not None for row in rows)
            return [Stamp(row[0], row[2] if is_timed else None, row[3]) for row in rows], hidden, first
        return [Stamp(recording, shown, length) for recording, shown, _, length in rows], hidden, first

    def read(self, indices: Sequence[int]) -> Iterator[Pixels]:
        """The frames at rising indices."""
        return map(self._screen.pixels, (self._found_by_time if self._by_time else self._counted)(indices))

    def _count_frames(self) -> list[int]:
        """The packet that each frame comes from. A short clip's frames are kept, to spare a second decoding."""
        self._kept: list[Any] | None = []
        numbers: list[int] = []
        for frame in self._played():
            numbers.append(numbers[-1] if frame.pts is None and numbers else frame.pts or 0)
            if self._kept is not None:
                self._kept.append(frame)
                self._kept = self._kept if len(numbers) * frame.width * frame.height <= _KEPT_PIXELS else None
        return numbers

    def _played(self) -> Iterator[Any]:
        """Every frame from the start, with the number of its packet in the place of its time."""
        with open_container(self._file, "a video") as container:
            stream, decoder = _decoder(container)
            for number, packet in enumerate(packets(container, stream)):
                packet.pts = packet.dts = number
                yield from decoder.decode(packet)
            yield from decoder.decode(None)

    def _counted(self, indices: Sequence[int]) -> Iterator[Any]:
        wanted = Counter(indices)
        for index, frame in zip(range(indices[-1] + 1), self._kept or self._played(), strict=False):
            yield from [frame] * wanted[index]

    def _found_by_time(self, indices: Sequence[int]) -> Iterator[Any]:
        """Stretches without any wanted frame are skipped, from keyframe to keyframe."""
        frames: Iterator[Any] = iter(())
        frame, wanted = None, [self._stamps[index] for index in indices]
        self._wanted = set(wanted)
        for stamp in wanted:
            key = max(bisect_right(self._keys, stamp) - 1, 0)
            if frame is None or (self._keys and self._keys[key] > self._fed):
                frames, frame = self._start(key, stamp)
            while frame.pts < stamp:
                if (following := next(frames, None)) is not None:
                    frame = following
                elif frame.pts == self._stamps[-2]:  # the last packet held half a frame, or only repeated one
                    break
                else:
                    raise MediaError(_UNDECODABLE)
            yield frame

    def _start(self, key: int, stamp: int) -> tuple[Iterator[Any], Any]:
        """Decode from a keyframe. Some formats seek only roughly, so go further back if that was too late."""
        for earlier in dict.fromkeys((key, max(key - 1, 0), 0, -1)):
            self._container.seek(self._keys[earlier] if earlier >= 0 and self._keys else 0, stream=self._stream)
            self._decoder.flush_buffers()
            frames = self._decoded()
            if (frame := next(frames, None)) is not None and frame.pts <= stamp:
                return frames, frame
        raise MediaError(_UNDECODABLE)

    def _decoded(self) -> Iterator[Any]:
        self._fed = self._stamps[0]
        """How far the decoder has been fed, which is ahead of its frames. A seek would throw that work away."""
        for packet in self._container.demux(self._stream):
            self._fed = max(self._fed, packet.pts or self._fed)
            if self._decoder.name == "h264":  # a frame that nothing refers to need not be decoded
                self._decoder.skip_frame = "DEFAULT" if packet.pts in self._wanted else "NONREF"
            yield from self._decoder.decode(packet)


def _is_before(time: int | None, other: int | None) -> bool:
    return time is not None and other is not None and time < other
