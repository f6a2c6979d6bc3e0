"""A prompt as finished embeddings, with no LM in memory."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmproj.checkpoint import Checkpoint
from mmproj.errors import CheckpointError
from mmproj.prompt.engines.host import on_the_host
from mmproj.prompt.placement import Placement


class Embedded(NamedTuple):
    """One prompt, with no batch axis. An LM that is given only some of these may answer wrongly, and silently."""

    inputs_embeds: Tensor
    position_ids: Tensor
    """[tokens], or [3, tokens] for an LM that places tokens by time, row and column."""
    token_types: Tensor
    """0 for text, 1 for images, 2 for video, 3 for audio."""
    per_layer_inputs: Tensor | None
    """[tokens, layers, width], for an LM whose layers each take an embedding of their own."""


@on_the_host()
def embedded(prompt: Placement, dtype: torch.dtype | None) -> Embedded:
    handoff, types = prompt.lm.handoff, prompt.token_types
    ids = prompt.input_ids.masked_fill(types > 0, 0)  # a placeholder may lie beyond the table
    like = prompt.items[0].embedding.tensor if prompt.items else None

    def look_up(tables: Sequence[str], ids: Tensor) -> Tensor:
        rows = _rows(prompt.lm.checkpoint, tables, ids)
        return rows.to(None if like is None else like.device, dtype or (rows if like is None else like).dtype)

    inputs_embeds = prompt.splice(handoff.text_embeddings(look_up, ids))
    positions = handoff.positions(len(prompt), [(run, item.embedding) for item in prompt.items for run in item.runs])
    per_layer = handoff.per_layer_inputs(look_up, ids, types > 0)
    return Embedded(inputs_embeds, positions.to(inputs_embeds.device), types.to(inputs_embeds.device), per_layer)


def _rows(checkpoint: Checkpoint, tables: Sequence[str], ids: Tensor) -> Tensor:
    ending = f"{tables[0].rpartition('.')[2]}.weight"
    saved_as = {_bare(name): name for name in checkpoint if name.endswith(ending)}
    name = next(filter(None, (saved_as.get(_bare(f"{table}.weight")) for table in tables)), None)
    rows = None if name is None else checkpoint.rows(name, ids.tolist())
    if rows is None or not rows.is_floating_point() or rows.itemsize < 2:
        raise CheckpointError(f"{tables[0]}.weight is missing or quantised; use a checkpoint that holds it as floats")
    return rows


def _bare(name: str) -> tuple[str, ...]:
    """Savers differ in how many levels they call "model"."""
    return tuple(level for level in name.split(".") if level != "model")
