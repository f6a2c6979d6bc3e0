"""One modality's way from sources to embeddings: cut into pieces, run in packed batches, and joined again."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmproj.errors import MediaError, NonFiniteError
from mmproj.hir import Module, Size, ops
from mmproj.hir.passes.inputs import supply
from mmproj.media.pieces import CUTTERS, OUTLINERS, Pieces, check_tokens
from mmproj.runtime import Plan, batches
from mmproj.spec.config import Modality
from mmproj.spec.embedding import Embedding


def modules_for(hir: Module, features: bool) -> list[Module]:
    """What a pipeline binds: the main module, and the first pass of a model that needs a whole clip's peak."""
    wanted = ["features"] if features else [name for name in hir.outputs if name not in ("features", "peak")]
    if "peak" not in hir.outputs:
        return [hir.select(wanted)]
    return [supply(hir, "peak").hir.select(wanted), hir.select(["peak"])]


class Item(NamedTuple):
    """A decoded item."""

    pieces: Pieces
    tokens: int
    share: float
    """How much of a batch it takes."""


@dataclass
class _Result:
    """An item's outputs, as far as they are filled."""

    pieces: Pieces
    tokens: int
    filled: int = 0
    outputs: list[Tensor] = field(default_factory=list)

    def fill(self, parts: Iterable[Tensor]) -> None:
        parts = list(parts)
        self.outputs = self.outputs or [_room_for(self.tokens, part) for part in parts]
        for output, part in zip(self.outputs, parts, strict=True):
            output[self.filled : self.filled + len(part)] = part
        self.filled += len(parts[0])


def _room_for(tokens: int, part: Tensor) -> Tensor:
    if not part.is_cpu:
        return part.new_empty((tokens, part.shape[1]))
    # numpy asks Linux for huge pages, so a long clip's embedding fills three times as fast as in torch's memory.
    return torch.from_numpy(np.empty((tokens, part.shape[1] * part.itemsize), np.uint8)).view(part.dtype)


class _Piece(NamedTuple):
    result: _Result
    size: Size
    media: Tensor
    peak: Tensor | None = None


class Pipeline:
    def __init__(
        self, modality: Modality, geometry: Any, fingerprint: str, plan: Plan, first_pass: Plan | None = None
    ) -> None:
        self._fingerprint, self._cut = fingerprint, CUTTERS[modality]
        if modality != "audio":
            self._cut = partial(self._cut, admit=self._tokens, resizer=plan.target.resizer)
        self._places_tokens = not (plan.hir.find(ops.query_attention) or plan.hir.find(ops.frames))
        self.modality, self.geometry, self.plan, self._first_pass = modality, geometry, plan, first_pass

    def decode(self, source: object) -> Item:
        """The host's share of the work, and every check on the input."""
        pieces = self._cut(source, self.geometry)
        footprint = sum(self.plan.measure(size).footprint for size in pieces.sizes)
        return Item(pieces, self._tokens(pieces), footprint / self.plan.target.capacity)

    def outline(self, source: object) -> Embedding:
        """From the header: all of the embedding but its values, for which it has a tensor on the meta device."""
        pieces = OUTLINERS[self.modality](source, self.geometry)
        shape = self._tokens(pieces), self.plan.hir.output.width
        return self._embedding(_Result(pieces, shape[0], outputs=[torch.empty(shape, device="meta")]))

    def _tokens(self, pieces: Pieces) -> int:
        if not (tokens := sum(self.plan.measure(size).tokens for size in pieces.sizes)):
            raise MediaError(f"too short for this model: {pieces.duration * 1000:.0f} ms give no token")
        check_tokens(self.modality, tokens, "features" in self.plan.hir.outputs)
        return tokens

    def run(self, items: Iterable[Item], most_tokens: float = math.inf) -> Iterator[Embedding]:
        """The items' embeddings, in order. Nothing here waits for the device."""
        pieces = (piece for item in items for piece in self._pieces_of(_Result(item.pieces, item.tokens)))
        for batch in self._batches(self.plan, pieces, most_tokens):
            outputs = self._run(self.plan, batch)
            counts = [self.plan.measure(piece.size).tokens for piece in batch]
            for piece, *parts in zip(batch, *(output.split(counts) for output in outputs), strict=True):
                piece.result.fill(parts)
                if piece.result.filled == piece.result.tokens:
                    yield self._embedding(piece.result)

    def _pieces_of(self, item: _Result) -> Iterator[_Piece]:
        def read(peak: Tensor | None = None) -> Iterator[_Piece]:
            pairs = zip(item.pieces.sizes, item.pieces.read(), strict=True)
            # The last few samples of a long clip may be too few for a token.
            return (_Piece(item, size, media, peak) for size, media in pairs if self.plan.measure(size).tokens)

        if self._first_pass is None:
            return read()
        peaks = [self._run(self._first_pass, batch)[0] for batch in self._batches(self._first_pass, read())]
        return read(torch.cat(peaks).amax())

    @staticmethod
    def _batches(plan: Plan, pieces: Iterable[_Piece], most_tokens: float = math.inf) -> Iterator[list[_Piece]]:
        def share(piece: _Piece) -> float:
            measure = plan.measure(piece.size)
            return max(measure.footprint / plan.target.capacity, measure.tokens / most_tokens)

        return batches(pieces, share, 1)

    @staticmethod
    def _run(plan: Plan, batch: list[_Piece]) -> list[Tensor]:
        parts = [plan.target.upload(piece.media) for piece in batch]  # a device joins them sooner than the host
        media = parts[0] if len(parts) == 1 else torch.cat(parts)
        peaks = [piece.peak for piece in batch if piece.peak is not None]
        supplied = {"peak": torch.stack(peaks)} if peaks else {}
        return list(plan.outputs(media, [piece.size for piece in batch], **supplied).values())

    def _embedding(self, item: _Result) -> Embedding:
        pieces, (tensor, *deepstack), grid = item.pieces, item.outputs, None
        if self.modality != "audio":
            count, (height, width) = len(pieces.sizes), pieces.sizes[0]
            cell = max(math.isqrt(height * width * count // item.tokens), 1)
            grid = count, height // cell, width // cell
            grid = grid if math.prod(grid) == item.tokens and self._places_tokens else None
        return Embedding(
            tensor,
            self.modality,
            grid,
            pieces.tiles,
            pieces.times,
            pieces.duration,
            tuple(deepstack),
            self._fingerprint,
        )


def check_finite(levels: Iterable[Tensor], name: str) -> None:
    """This waits for the device, so it comes after the runs."""
    for tensor in levels:
        if not torch.stack(torch.aminmax(tensor)).isfinite().all():
            cause = "float16 overflows in this model: load it with dtype='bfloat16' or 'float32'"
            if tensor.dtype != torch.float16:
                cause = "the checkpoint's weights are probably damaged: fetch or save them again"
            raise NonFiniteError(f"{name}: the embedding holds inf or NaN; {cause}")
