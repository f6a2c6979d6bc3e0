"""The hand-off to an LM that places tokens by time, row and column (M-RoPE)."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Rule, rule
from mmproj.spec.handoff import Handoff


@dataclass(frozen=True)
class GridHandoff(Handoff):
    tables: tuple[str, ...] = "model.language_model.embed_tokens", "model.embed_tokens"
    merge: int = 2
    """Patches along a token's side: the LM counts grids in patches."""
    group: int = 2
    """Frames to a piece."""

    def token_inputs(self, token_types: Tensor) -> dict[str, Tensor]:
        return {"mm_token_type_ids": token_types}

    def item_inputs(self, embeddings: Sequence[Embedding]) -> dict[str, Tensor]:
        grids = defaultdict(list)
        for each in embeddings:
            grids[f"{each.modality}_grid_thw"].append(each.grid)
        return {name: torch.tensor(own) * torch.tensor([1, self.merge, self.merge]) for name, own in grids.items()}

    def encoder_output(self, embeddings: Sequence[Embedding]) -> Any:
        from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

        if not (levels := [list(level) for level in zip(*(each.deepstack for each in embeddings), strict=True)]):
            return super().encoder_output(embeddings)
        return BaseModelOutputWithDeepstackFeatures(pooler_output=self.pooled(embeddings), deepstack_features=levels)

    def piece_seconds(self, video: Embedding) -> float:
        """How long each of its pieces lasts."""
        return self.group * video.duration / len(video.times)

    def time_positions(self, embedding: Embedding, pieces: int) -> Tensor:
        """Where on the axis of time each piece lies."""
        return torch.arange(pieces)

    def positions(self, length: int, runs: Sequence[tuple[range, Embedding]]) -> Tensor:
        """[3, tokens]. Text counts up on all three axes. An item spreads from its start, and text resumes after it."""
        parts, done, following = [], 0, 0
        for run, embedding in runs:
            assert embedding.grid is not None
            _, rows, columns = embedding.grid
            times = self.time_positions(embedding, len(run) // (rows * columns))
            parts.append(following + torch.arange(run.start - done).expand(3, -1))
            following += run.start - done
            parts.append(following + torch.cartesian_prod(times, torch.arange(rows), torch.arange(columns)).T)
            done, following = run.stop, int(parts[-1].max()) + 1
        return torch.cat([*parts, following + torch.arange(length - done).expand(3, -1)], dim=1)

    @property
    def rule(self) -> Rule | None:
        return rule("grid")


@dataclass(frozen=True)
class QwenHandoff(GridHandoff):
    """vLLM's media input takes the rows of Qwen's models with their grids."""

    def vllm_item(self, embedding: Embedding) -> dict[str, Tensor]:
        return {f"{embedding.modality}_embeds": embedding.side_by_side, **self.vllm_facts(embedding)}

    def vllm_items(self, items: Sequence[Any]) -> dict[str, Any]:
        fields = super().vllm_items(items)
        return {key: (torch.cat if key.endswith("_embeds") else torch.stack)(values) for key, values in fields.items()}
