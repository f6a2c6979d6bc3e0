"""For LMs that place tokens by time, row and column."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mmproj.spec.dialect import Grids
from mmproj.spec.embedding import Embedding


def _grid(embedding: Embedding) -> tuple[int, int, int]:
    assert embedding.grid is not None
    return embedding.grid


def patch_grids(embeddings: Sequence[Embedding], grids: Grids) -> Tensor:
    """Each item's pieces, rows and columns, counted in patches."""
    return torch.tensor([_grid(each) for each in embeddings]) * torch.tensor([1, grids.merge, grids.merge])


def piece_seconds(films: Sequence[Embedding], grids: Grids) -> Tensor:
    return torch.tensor([grids.group * film.duration / len(film.times) for film in films], dtype=torch.float32)


def grid_positions(length: int, runs: Sequence[tuple[range, Embedding]], grids: Grids) -> Tensor:
    """[3, tokens]. Text counts up on all three axes. An item spreads from where it starts, and text resumes after."""
    parts, done, following = [], 0, 0
    for run, embedding in runs:
        _, rows, columns = _grid(embedding)
        times = torch.arange(len(run) // (rows * columns))
        if grids.per_second and embedding.modality == "video":
            times = (times * (grids.per_second * piece_seconds([embedding], grids))).long()
        parts.append(following + torch.arange(run.start - done).expand(3, -1))
        following += run.start - done
        parts.append(following + torch.cartesian_prod(times, torch.arange(rows), torch.arange(columns)).T)
        done, following = run.stop, int(parts[-1].max()) + 1
    return torch.cat([*parts, following + torch.arange(length - done).expand(3, -1)], dim=1)
