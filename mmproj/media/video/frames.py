"""A decoded video frame as a player shows it: in square pixels, upright, on white, and without HDR."""

from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
from av.filter import Graph
from av.video.reformatter import VideoReformatter

from mmproj.media.image.pixels import Pixels, check_size, of_array, turned

_PEAK, _WHITE = 1000, 203
"""In nits: the brightest HDR that is kept apart, and the white of paper (ITU-R BT.2408)."""

# For the transfer functions PQ and HLG (ITU-R BT.2100): from the signal, ld(0), to light as a share of the peak.
_TO_LIGHT = {
    16: f"st(1,pow(ld(0),1/78.84375));pow(max(ld(1)-0.8359375,0)/(18.8515625-18.6875*ld(1)),6.277395)*10000/{_PEAK}",
    18: "pow(if(lte(ld(0),0.5),ld(0)*ld(0)/3,(exp((ld(0)-0.55991073)/0.17883277)+0.28466892)/12),1.2)",
}
_TO_SRGB = "if(lte(ld(0),0.0031308),12.92*ld(0),1.055*pow(ld(0),1/2.4)-0.055)"
_BT709 = 1
_BT2020_TO_BT709 = "1.6605:-0.5876:-0.0728:0:-0.1246:1.1329:-0.0083:0:-0.0182:-0.1006:1.1187"


class Screen:
    """Shows one video's frames, all at the size and turn of the first."""

    def __init__(self, first: Any, aspect: Fraction | None) -> None:
        self._stored = first.height, max(round(first.width * (aspect or 1)), 1)
        check_size(*self._stored, "its frames are")
        self._turn, self._converter, self._tone_mapper = _turn_of(first), VideoReformatter(), cache(_tone_mapper)
        self.size = self._stored[::-1] if self._turn[0] else self._stored

    def pixels(self, frame: Any) -> Pixels:
        if frame.color_trc in _TO_LIGHT:
            kind = frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range
            (graph := self._tone_mapper(*kind, frame.color_trc, frame.color_primaries)).push(frame)
            frame = graph.pull()
        height, width = self._stored
        has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
        pixels: Any = self._converter.reformat(frame, width, height, "rgba" if has_alpha else "rgb24").to_ndarray()
        return turned(of_array(pixels) if has_alpha else pixels, *self._turn)


def _tone_mapper(width: int, height: int, format: str, matrix: int, range: int, transfer: int, primaries: int) -> Any:
    """FFmpeg's `tonemap` keeps the darker half as it is and rolls the rest off. The other filters give it linear light.

    The tone mapping in `scale` is shorter to ask for, but takes seconds to set up, and dims white to a grey.
    """

    def curve(formula: str) -> tuple[str, str]:
        return "lutrgb", ":".join(f"{channel}='st(0,val/65535);65535*({formula})'" for channel in "rgb")

    source = f"video_size={width}x{height}:pix_fmt={format}:time_base=1/1:colorspace={matrix}:range={range}"
    filters = [
        ("buffer", source),
        ("format", "gbrp16le"),
        curve(_TO_LIGHT[transfer]),
        ("format", "gbrpf32le"),
        *[("colorchannelmixer", _BT2020_TO_BT709)] * (primaries != _BT709),
        ("exposure", f"exposure={np.log2(_PEAK / _WHITE)}"),
        ("tonemap", f"tonemap=mobius:param=0.5:desat=0:peak={_PEAK / _WHITE}"),
        ("format", "gbrp16le"),
        curve(_TO_SRGB),
        ("format", "rgb24"),
        ("buffersink", None),
    ]
    graph = Graph()
    graph.link_nodes(*(graph.add(*each) for each in filters)).configure()
    return graph


def _turn_of(frame: Any) -> tuple[bool, bool, bool]:
    """FFmpeg's display matrix shows (x, y) at (ax + cy, bx + dy). Cameras use it to turn and to mirror."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, False, False
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    return (True, b < 0, c < 0) if abs(b) > abs(a) else (False, d < 0, a < 0)
