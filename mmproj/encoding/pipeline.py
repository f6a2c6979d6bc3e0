"""One modality's way from sources to embeddings: cut into pieces, run in packed batches, and joined again."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmproj.encoding.recipe import Recipe
from mmproj.errors import NonFiniteError
from mmproj.hir import Size
from mmproj.media.pieces import CUTTERS, CutItem
from mmproj.runtime import Plan, batches
from mmproj.runtime.allocating import fresh_empty
from mmproj.spec.embedding import Embedding


class Item(NamedTuple):
    """A decoded item."""

    cut: CutItem
    outline: Embedding
    rows: int
    """The tokens of its pieces, before any join."""
    share: float
    """How much of a batch it takes."""


@dataclass
class _Result:
    """The tokens of an item's pieces, as far as they are filled in."""

    item: Item
    filled: int = 0
    levels: list[Tensor] = field(default_factory=list)

    def fill(self, parts: list[Tensor]) -> None:
        self.levels = self.levels or [_room_for(self.item.rows, part) for part in parts]
        for level, part in zip(self.levels, parts, strict=True):
            level[self.filled : self.filled + len(part)] = part
        self.filled += len(parts[0])


def _room_for(tokens: int, part: Tensor) -> Tensor:
    shape = tokens, part.shape[1]
    return fresh_empty(shape, part.dtype) if part.is_cpu else part.new_empty(shape)


class _Input(NamedTuple):
    """One piece on its way into a batch."""

    result: _Result
    size: Size
    media: Tensor
    peak: Tensor | None = None


class Pipeline:
    """A recipe whose modules are bound, in their order. Its embeddings carry the fingerprint and the settings."""

    def __init__(
        self, recipe: Recipe, plans: Iterable[Plan], fingerprint: str = "", settings: Mapping[str, Any] = {}
    ) -> None:
        self.recipe, self.geometry, self.fingerprint, self.settings = recipe, recipe.geometry, fingerprint, settings
        self.plans = list(plans)
        self.plan = self.plans[0]
        self._first_pass = None if recipe.peak is None else self.plans[1]
        self._join = None if recipe.join is None else self.plans[-1]

    def decode(self, source: object) -> Item:
        """The host's share of the work, and every check on the input."""
        modality, target = self.recipe.modality, self.plan.target
        pictures = {} if modality == "audio" else {"admit": self.recipe.tokens, "resizer": target.resizer}
        cut = CUTTERS[modality](source, self.geometry, **pictures)
        footprint = sum(self.plan.measure(size).footprint for size in cut.sizes)
        return Item(cut, self.recipe.outline(cut), self.recipe.rows(cut), footprint / target.capacity)

    def run(self, items: Iterable[Item], most_tokens: float = math.inf) -> Iterator[Embedding]:
        """The items' embeddings, in order. Nothing here waits for the device."""
        pieces = (piece for item in items for piece in self._pieces_of(_Result(item)))
        for batch in self._batches(self.plan, pieces, most_tokens):
            outputs = self._run(self.plan, batch)
            counts = [self.plan.measure(piece.size).tokens for piece in batch]
            for piece, *parts in zip(batch, *(output.split(counts) for output in outputs), strict=True):
                piece.result.fill(parts)
                if piece.result.filled == piece.result.item.rows:
                    yield self._embedding(piece.result.item, piece.result.levels)

    def _pieces_of(self, result: _Result) -> Iterator[_Input]:
        def read(peak: Tensor | None = None) -> Iterator[_Input]:
            pairs = zip(result.item.cut.sizes, result.item.cut.read(), strict=True)
            # The last few samples of a long clip may be too few for a token.
            return (_Input(result, size, media, peak) for size, media in pairs if self.plan.measure(size).tokens)

        if self._first_pass is None:
            return read()
        peaks = [self._run(self._first_pass, batch)[0] for batch in self._batches(self._first_pass, read())]
        return read(torch.cat(peaks).amax())

    @staticmethod
    def _batches(plan: Plan, pieces: Iterable[_Input], most_tokens: float = math.inf) -> Iterator[list[_Input]]:
        def share(piece: _Input) -> float:
            measure = plan.measure(piece.size)
            return max(measure.footprint / plan.target.capacity, measure.tokens / most_tokens)

        return batches(pieces, share, 1)

    def _run(self, plan: Plan, batch: list[_Input]) -> list[Tensor]:
        parts = [plan.target.upload(piece.media) for piece in batch]  # a device joins them sooner than the host
        media = parts[0] if len(parts) == 1 else torch.cat(parts)
        peaks = [piece.peak for piece in batch if piece.peak is not None]
        supplied = {self._first_pass.hir.main: torch.stack(peaks)} if self._first_pass and peaks else {}
        return list(plan.outputs(media, [piece.size for piece in batch], **supplied).values())

    def _embedding(self, item: Item, levels: list[Tensor]) -> Embedding:
        if self._join is not None:
            levels = [self._join(level.float(), [self.recipe.join_size(item.cut)]) for level in levels]
        maker: Any = {"fingerprint": self.fingerprint, "settings": dict(self.settings)}
        return replace(item.outline, tensor=levels[0], deepstack=tuple(levels[1:]), **maker)


def check_finite(levels: Iterable[Tensor], name: str) -> None:
    """This waits for the device, so it comes after the runs."""
    for tensor in levels:
        if not torch.stack(torch.aminmax(tensor)).isfinite().all():
            cause = "float16 overflows in this model: load it with dtype='bfloat16' or 'float32'"
            if tensor.dtype != torch.float16:
                cause = "the checkpoint's weights are probably damaged: fetch or save them again"
            raise NonFiniteError(f"{name}: the embedding holds inf or NaN; {cause}")
