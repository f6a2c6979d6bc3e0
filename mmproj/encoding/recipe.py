"""All that a config says of one modality: its graphs, its geometry, and so any item's layout. It needs no weights."""

from functools import lru_cache, partial
from typing import Any

import torch

from mmproj import builders
from mmproj.errors import MediaError
from mmproj.hir import Module, Role, Size
from mmproj.hir.passes.inputs import supply
from mmproj.media.pieces import OUTLINERS, CutItem, check_tokens
from mmproj.spec.config import Config, Modality
from mmproj.spec.embedding import Embedding, Piece


class Recipe:
    """With `features`, it is for the tower's own rows. `hir` is a graph in the place of the family's."""

    def __init__(self, config: Config, modality: Modality, features: bool = False, hir: Module | None = None) -> None:
        hir, join, self.settings = builders.build(config, modality) if hir is None else builders.Built(hir, None, {})
        self.modality, self.features = modality, features
        self.geometry: Any = builders.encoder_for(config, modality).geometry(config)

        levels = hir.named(Role.FEATURES) if features else [hir.main, *hir.named(Role.LEVEL)]
        peaks, grids = hir.named(Role.PEAK), hir.named(Role.FEATURE_GRID if features else Role.GRID)
        self.main = (supply(hir, *peaks).hir if peaks else hir).select(levels)
        """From pieces to their tokens."""
        self.peak = hir.select(peaks) if peaks else None
        """The first pass of a model that needs a whole item's peak."""
        self.join = None if features else join
        """From the tokens of an item's pieces to the item's."""
        self._measure = lru_cache(maxsize=1024)(partial(_measure, self.main, hir.select(grids) if grids else None))

    @property
    def modules(self) -> list[Module]:
        """What a pipeline binds."""
        return [module for module in (self.main, self.peak, self.join) if module is not None]

    @property
    def widths(self) -> list[int]:
        """Of each level of an embedding."""
        return [(level if self.join is None else self.join.output).width for level in self.main.outputs.values()]

    def rows(self, cut: CutItem) -> int:
        """The tokens of all of an item's pieces, before any join."""
        return sum(self._measure(size)[0] for size in cut.sizes)

    def join_size(self, cut: CutItem) -> Size:
        """An item's row of the join's sizes."""
        return self.rows(cut), *cut.arrangement

    def tokens(self, cut: CutItem) -> int:
        """The tokens of an item's embedding. Too many are refused."""
        tokens = self.rows(cut) if self.join is None else self.join.tokens([self.join_size(cut)])
        check_tokens(self.modality, tokens, self.features)
        return tokens

    def outline_of(self, source: object) -> Embedding:
        """`outline`, from a source's header."""
        return self.outline(OUTLINERS[self.modality](source, self.geometry))

    def outline(self, cut: CutItem) -> Embedding:
        """All of an item's embedding but its values, for which it has a tensor on the meta device."""
        if not (tokens := self.tokens(cut)):
            raise MediaError(f"too short for this model: {cut.duration * 1000:.0f} ms give no token")
        grids = (self._measure(size)[1] for size in cut.sizes)
        pieces = tuple(Piece(role, *grid) for role, grid in zip(cut.roles, grids, strict=False) if grid)
        is_regular = self.join is None and len({(piece.rows, piece.columns) for piece in pieces}) == 1
        grid = (len(pieces), pieces[0].rows, pieces[0].columns) if is_regular else None
        tensor = torch.empty((tokens, self.widths[0]), device="meta")
        return Embedding(
            tensor, self.modality, grid, cut.tiles, cut.times, cut.duration, pieces=pieces, size=cut.original
        )


def recipes_of(config: Config, features: bool = False) -> dict[Modality, Recipe]:
    """One for each modality that the model takes."""
    return {modality: Recipe(config, modality, features) for modality in builders.modalities(config)}


def modules_of(recipes: dict[Modality, Recipe]) -> list[Module]:
    return [module for recipe in recipes.values() for module in recipe.modules]


def _measure(main: Module, grid: Module | None, size: Size) -> tuple[int, list[int]]:
    """One piece's tokens, and their rows and columns if they have any."""
    return main.tokens([size]), [] if grid is None else grid.layout([grid.output], [size])[0][0].tolist()
