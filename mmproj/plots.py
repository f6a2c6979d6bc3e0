"""Tokens drawn over what they came from. It needs matplotlib, the extra [plots]."""

from typing import Any

import numpy as np
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure
from torch import Tensor

from mmproj.encoding.frontend import FrontEnd
from mmproj.errors import MediaError
from mmproj.media import load_audio
from mmproj.media.cells import source_in
from mmproj.media.kinds import choose_kind
from mmproj.media.source import blaming, name_of
from mmproj.spec.config import Modality
from mmproj.spec.embedding import Embedding


def grid(front: FrontEnd, source: Any) -> Figure:
    """What the model sees, with each token's place.

    Args:
        front: From `load`.
        source: A picture, a recording or a video.

    Raises:
        MediaError: If it cannot be read, or the model cannot take it.
    """
    modality, embedding = _encoded(front, source)
    return _draw(front, modality, source, embedding, None, f"{len(embedding)} tokens")


def similarity(front: FrontEnd, source: Any, token: int) -> Figure:
    """Each token's cosine with one of them, after their mean is taken off. Red is alike, and blue opposite.

    Args:
        front: From `load`.
        source: A picture, a recording or a video.
        token: The number of the one to compare with.

    Raises:
        MediaError: If it cannot be read, or the model cannot take it.
    """
    modality, embedding = _encoded(front, source)
    rows = _centred(embedding)
    colours = pyplot.get_cmap("coolwarm")(torch.cosine_similarity(rows, rows[token, None]).numpy() / 2 + 0.5)
    return _draw(front, modality, source, embedding, colours[:, :3], f"likeness to token {token}")


def components(front: FrontEnd, source: Any) -> Figure:
    """The tokens' first three principal components as red, green and blue.

    Args:
        front: From `load`.
        source: A picture, a recording or a video.

    Raises:
        MediaError: If it cannot be read, or the model cannot take it.
    """
    modality, embedding = _encoded(front, source)
    scores = torch.linalg.svd(_centred(embedding), full_matrices=False).U[:, :3].numpy()
    low, high = np.percentile(scores, [2, 98], axis=0)
    colours = np.pad(np.clip((scores - low) / (high - low + 1e-12), 0, 1), ((0, 0), (0, 3 - scores.shape[1])))
    return _draw(front, modality, source, embedding, colours, "principal components")


def _encoded(front: FrontEnd, source: Any) -> tuple[Modality, Embedding]:
    with blaming(name_of(source := source_in(source))):
        modality = choose_kind(source, front.modalities)
    return modality, front.encode(modality, source)


def _centred(embedding: Embedding) -> Tensor:
    rows = embedding.tensor.float().cpu()
    return rows - rows.mean(0)


def _draw(front: FrontEnd, modality: Modality, source: Any, embedding: Embedding, colours: Any, title: str) -> Figure:
    draw = _over_spectrogram if modality == "audio" else _over_pieces
    figure = draw(front, source_in(source), embedding, colours)
    figure.suptitle(title)
    pyplot.close(figure)  # a notebook shows the figure that is returned, and would show an open one twice
    return figure


def _over_pieces(front: FrontEnd, source: Any, embedding: Embedding, colours: Any) -> Figure:
    pipeline, pieces = front.pipeline(embedding.modality), embedding.pieces
    if not pieces or (colours is not None and pipeline.recipe.join is not None):
        raise MediaError("this model's tokens have no places in the picture; load it with features=True")
    cut, across = pipeline.decode(source).cut, embedding.tiles[1] or min(len(pieces), 4)
    down, size = -(-len(pieces) // across), 7 / max(across, 1.4)
    inches = size * across, size * down * pieces[0].rows / pieces[0].columns + 0.4
    figure, places = pyplot.subplots(down, across, figsize=inches, squeeze=False, layout="constrained")
    for place in places.flat:
        place.set_axis_off()
    for place, (_, rows, columns), pixels, sides in zip(places.flat, pieces, cut.read(), cut.sizes, strict=False):
        box = 0, columns, rows, 0
        place.imshow(pixels.cpu().numpy().reshape(-1, *sides, 3)[0], extent=box)
        if colours is None:
            place.hlines(range(1, rows), 0, columns, "white", linewidth=0.6)
            place.vlines(range(1, columns), 0, rows, "white", linewidth=0.6)
        else:
            own, colours = np.split(colours, [rows * columns])
            place.imshow(own.reshape(rows, columns, 3), extent=box, alpha=0.65, interpolation="nearest")
    return figure


def _over_spectrogram(front: FrontEnd, source: Any, embedding: Embedding, colours: Any) -> Figure:
    pipeline = front.pipeline("audio")
    rate, window = pipeline.geometry.rate, pipeline.geometry.length
    # A model that pads gives tokens past the clip's end, so their pace comes from a full window.
    end = len(embedding) * window / rate / pipeline.plan.measure(pipeline.geometry.cut(window)[0].size).tokens
    figure, place = pyplot.subplots(figsize=(9, 3), layout="constrained")
    samples = np.pad(load_audio(source, rate), (0, 512))
    place.specgram(samples + 1e-9, NFFT=512, Fs=rate, noverlap=352, cmap="gray_r", vmin=-110)
    if colours is None:
        place.vlines(np.linspace(0, end, len(embedding) + 1), 0, rate / 2, "tab:blue", linewidth=0.3)
    else:
        place.imshow(colours[None], extent=(0, end, 0, rate / 2), aspect="auto", alpha=0.45, interpolation="nearest")
    place.set(xlabel="seconds", ylabel="Hz", xlim=(0, embedding.duration or end))
    return figure
