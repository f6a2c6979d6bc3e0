"""A prompt as finished embeddings, with no LM in memory."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from mmproj.checkpoint import Checkpoint
from mmproj.errors import CheckpointError
from mmproj.prompt.grids import grid_positions

if TYPE_CHECKING:
    from mmproj.prompt.prompt import Prompt


class Embedded(NamedTuple):
    """One prompt, with no batch axis. An LM that is given only some of these may answer wrongly, and silently."""

    inputs_embeds: Tensor
    position_ids: Tensor
    """[tokens], or [3, tokens] for an LM that places tokens by time, row and column."""
    token_types: Tensor
    """0 for text, 1 for images, 2 for video, 3 for audio."""
    per_layer_inputs: Tensor | None
    """[tokens, layers, width], for an LM whose layers each take an embedding of their own."""


def embedded(prompt: "Prompt", dtype: torch.dtype | None) -> Embedded:
    handoff, checkpoint, types = prompt.lm.handoff, prompt.lm.checkpoint, prompt.token_types
    ids = prompt.input_ids.masked_fill(types > 0, handoff.per_layer[1] if handoff.per_layer else 0)
    like = prompt.items[0].embedding.tensor if prompt.items else None

    def looked_up(suffix: str) -> Tensor:
        rows = _rows(checkpoint, [table + suffix for table in handoff.tables], ids)
        return rows.to(None if like is None else like.device, dtype or (rows if like is None else like).dtype)

    def scaled(rows: Tensor) -> Tensor:
        return (
            rows * rows.new_tensor(rows.shape[-1] ** 0.5) if handoff.scaled else rows
        )  # rounded first, as the LM does

    inputs_embeds, positions, per_layer = prompt.splice(scaled(looked_up(""))), torch.arange(len(prompt)), None
    if handoff.grids:
        runs = [(run, item.embedding) for item in prompt.items for run in item.runs]
        positions = grid_positions(len(prompt), runs, handoff.grids)
    if handoff.per_layer:
        per_layer = scaled(looked_up("_per_layer").unflatten(1, (-1, handoff.per_layer[0])))
    return Embedded(inputs_embeds, positions.to(inputs_embeds.device), types.to(inputs_embeds.device), per_layer)


def _rows(checkpoint: Checkpoint, tables: Sequence[str], ids: Tensor) -> Tensor:
    name = next((f"{table}.weight" for table in tables if f"{table}.weight" in checkpoint), None)
    rows = None if name is None else checkpoint.rows(name, ids.tolist())
    if rows is None or not rows.is_floating_point() or rows.itemsize < 2:
        raise CheckpointError(f"{tables[0]}.weight is missing or quantised; use a checkpoint that holds it as floats")
    return rows
