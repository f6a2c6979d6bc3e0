"""Opening a file with FFmpeg, and reading its packets to the end."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import av
from av.container import InputContainer
from av.format import Flags
from av.stream import Disposition, Stream

from mmproj.errors import MediaError
from mmproj.media.source import Nameless

# Playlists are left out: they would make FFmpeg open other files and addresses. So are formats that noise can pass for.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,av1,avi,bink,caf,dhav,dirac,dnxhd,dsf,dts,dv,eac3,flac,flic,flv,gxf,h264,hevc,ivf,"
    "loas,m4v,matroska,mjpeg,mov,mp3,mpc,mpc8,mpeg,mpegts,mpegvideo,mpjpeg,mxf,nsv,nut,obu,ogg,rm,smk,swf,tak,truehd,"
    "tta,vc1,voc,vvc,w64,wav,wtv,wv,yuv4mpegpipe"
)


@contextmanager
def open_container(file: IO[bytes], kind: str) -> Iterator[InputContainer]:
    file.seek(0)
    source: Any = Nameless(file)
    try:
        container = av.open(source, "r", options={"format_whitelist": _FORMATS})
    except av.FFmpegError as error:
        raise MediaError(f"not {kind}, or truncated before its index") from error
    try:
        with container:
            yield container
    except av.FFmpegError as error:
        raise MediaError(f"truncated or damaged ({error.strerror})") from error


def main_stream(container: InputContainer, kind: str) -> Any:
    """The stream of this kind that a player would choose, or None. Cover art is not video."""
    streams = [s for s in container.streams if s.type == kind and not s.disposition & Disposition.attached_pic]
    stream = max(streams, key=lambda stream: bool(stream.disposition & Disposition.default), default=None)
    if stream is not None and stream.codec_context is None:
        raise MediaError(f"its {kind} is in a codec that FFmpeg cannot decode")
    return stream


def longest_gap(container: InputContainer) -> float:
    """In formats whose clock may jump, FFmpeg's players take a gap of over ten seconds for a jump, and close it."""
    return 10.0 if container.format.flags & Flags.ts_discont.value else math.inf


def picture_start(container: InputContainer) -> float | None:
    """The time of a video's first frame, in seconds."""
    pictures = (each for each in container.streams.video if not each.disposition & Disposition.attached_pic)
    return next((float(s.start_time * s.time_base) for s in pictures if s.start_time is not None and s.time_base), None)


def packets(container: InputContainer, stream: Stream) -> Iterator[Any]:
    """The stream's packets. If the file stops short of the end that its header states, that is an error."""
    reached, longest = 0.0, 0.0
    for packet in container.demux():
        if packet.size and packet.pts is not None and packet.time_base:
            end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
            reached, longest = max(reached, end), max(longest, end - reached if reached else 0)
        if packet.size and packet.stream_index == stream.index:
            yield packet
    # The last packet may not say how long it lasts.
    if reached + longest + 0.15 < (stated := _stated_seconds(container, stream)):
        raise MediaError(f"truncated: it holds {reached:.1f} s of {stated:.1f} s")


def decoded(container: InputContainer, stream: Any) -> Iterator[Any]:
    """All of the stream's frames."""
    skipped = 0
    for count, packet in enumerate(packets(container, stream)):
        try:
            yield from stream.decode(packet)
        except av.InvalidDataError:
            # Tags lie among an MP3's packets where files were joined, and after the last.
            skipped += 1
            if container.format.name != "mp3" or skipped > 8 + count // 100:
                raise
    yield from stream.decode(None)


def _stated_seconds(container: InputContainer, stream: Stream) -> float:
    """0 where FFmpeg's figure is only an estimate. An MP3 has a true length if it also states its encoder's delay."""
    name = container.format.name
    if name.startswith("mov") or (name == "mp3" and stream.start_time):
        return float((stream.duration or 0) * (stream.time_base or 0))
    return (container.duration or 0) / av.time_base if name.startswith(("matroska", "flac")) else 0
