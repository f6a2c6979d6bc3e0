"""Mel spectrograms as nodes, so that they run on the device."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmproj.builders.builder import Builder
from mmproj.builders.layers.common import ceil_div, rows_of, zero_padded
from mmproj.hir import Node, Role, ops
from mmproj.spec.config import Settings

Array = NDArray[np.floating[Any]]

RATE = 16_000
HOP = 160
POINTS = 400
CONTEXT = 2 * HOP
"""The whole hops that cover how far a centred frame reaches to either side."""


def hann(size: int) -> Array:
    return np.hanning(size + 1)[:-1]


def htk_edges(bands: int, low: float, high: float) -> Array:
    """The corners of the filters, in Hz, evenly spaced on the HTK scale."""
    return np.geomspace(700 + low, 700 + high, bands + 2) - 700


def slaney_edges(bands: int, high: float) -> Array:
    """The same on Slaney's scale: 15 mels up to 1 kHz, then 27 for each factor of 6.4."""
    mels = np.linspace(0, 15 + 27 * np.log(high / 1000) / np.log(6.4), bands + 2)
    return np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))


def triangles(edges: Array, points: int, rate: int) -> Array:
    """The filter bank, [bins, bands], with peaks of 1."""
    bins = np.fft.rfftfreq(points, 1 / rate)
    return np.stack([np.interp(bins, edges[band : band + 3], [0, 1, 0]) for band in range(len(edges) - 2)], axis=1)


def centred_log_mel(
    g: Builder, settings: Settings, bands: int, samples: Node, span: Node, counts: Node, lead: Node | None = None
) -> Node:
    """Whisper's spectrogram: `counts` frames of each item, which is first zero-padded to `span` samples.

    With `lead`, items are excerpts: that much context is dropped, and the maximum is declared as the peak, so that a
    front end can replace it with the whole clip's.
    """
    settings.require(sampling_rate=RATE, hop_length=HOP, n_fft=POINTS, feature_size=bands, dither=0, padding_value=0)
    edges = slaney_edges(bands, RATE / 2)
    filters = g.constant("mel_filters", triangles(edges, POINTS, RATE) * 2 / (edges[2:] - edges[:-2]))

    wanted = counts if lead is None else counts + lead // HOP
    # Frames of pure padding have no power, so only those that reach the samples are transformed.
    audible = ops.clamp(ceil_div(samples.lengths + POINTS // 2, HOP), high=wanted)
    mel = zero_padded(ops.matmul(centred_power(g, samples, span, audible), filters), wanted)
    level = ops.log10(ops.clamp(mel if lead is None else rows_of(mel, counts, lead // HOP), low=1e-10))

    peak = ops.item_max(level, counts)
    if lead is not None:
        g.output("peak", peak, Role.PEAK)
    return near_peak(level, peak)


def centred_power(g: Builder, samples: Node, span: Node, counts: Node, points: int = POINTS) -> Node:
    """The spectra of `counts` frames of each item, which is zero-padded to `span` samples and reflected at its ends."""
    signal = ops.mirror(samples, samples.lengths, span + POINTS, POINTS // 2)
    frames = ops.frames(signal, signal.lengths, counts, POINTS, HOP, pad=0) * g.constant("hann", hann(POINTS))
    return ops.power(frames, points)


def near_peak(level: Node, peak: Node) -> Node:
    """Logarithms of power, held within 80 dB of their item's peak, and scaled to lie around 0."""
    item = ops.spread(ops.starts(ops.ones(level.lengths)), level.lengths)
    return (ops.clamp(level, low=ops.take(peak - 8, item).reshape(-1, 1)) + 4) / 4
