"""Token ids, and the embeddings that belong among them: all that an engine is given."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from mmproj.checkpoint import Checkpoint
from mmproj.errors import PromptError
from mmproj.prompt.towers import TowerSample
from mmproj.spec.embedding import Embedding
from mmproj.spec.handoff import Handoff

TOKEN_TYPES = {"image": 1, "video": 2, "audio": 3}
IGNORED = -100
"""The label of a token that is not learnt."""


class Placed(NamedTuple):
    """One item in a prompt."""

    embedding: Embedding
    runs: tuple[range, ...]
    """The positions that its rows take."""
    span: range
    """Those, with its delimiters and timestamps."""

    @property
    def positions(self) -> list[int]:
        return [position for run in self.runs for position in run]

    def shifted(self, by: int) -> Placed:
        *runs, span = (range(each.start + by, each.stop + by) for each in (*self.runs, self.span))
        return Placed(self.embedding, tuple(runs), span)


class Lm(NamedTuple):
    """The LM that a prompt is for."""

    model_type: str
    handoff: Handoff
    tokens: dict[str, int]
    """The placeholder of each modality."""
    pad: int
    checkpoint: Checkpoint
    tower: TowerSample


@dataclass(frozen=True, eq=False, repr=False)
class Placement:
    """A prompt's content. `Prompt` adds the ways to hand it to an engine."""

    input_ids: Tensor
    """[tokens], with a placeholder for each row of each item."""
    items: tuple[Placed, ...]
    lm: Lm
    unexpanded: Tensor | None = None
    """The ids with each item's marker as the template wrote it. None if the prompt was cut or given as ids."""
    answers: Tensor | None = None
    """For training: which tokens the assistant wrote."""

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def token_types(self) -> Tensor:
        """0 for text, 1 for an image's rows, 2 for a video's and 3 for a clip's."""
        types = torch.zeros_like(self.input_ids)
        for item in self.items:
            types[item.positions] = TOKEN_TYPES[item.embedding.modality]
        return types

    @property
    def labels(self) -> Tensor:
        """The ids, with -100 for media, and under `answers_only` for all that the assistant did not write."""
        learnt = self.token_types == 0
        return self.input_ids.masked_fill(~(learnt if self.answers is None else learnt & self.answers), IGNORED)

    def truncated(self, max_length: int, drop: Literal["start", "end"] = "end") -> Self:
        """At most `max_length` tokens. An item that the cut would pass through is dropped whole."""
        if drop not in ("start", "end") or max_length < 1:
            raise PromptError(f'a prompt is cut at its "start" or "end" to 1 token or more, not {drop!r}, {max_length}')
        if len(self) <= max_length:
            return self
        cut = max_length if drop == "end" else len(self) - max_length
        for span in (item.span for item in (reversed(self.items) if drop == "end" else self.items)):
            if span.start < cut < span.stop:
                cut = span.start if drop == "end" else span.stop
        start, stop = (0, cut) if drop == "end" else (cut, len(self))
        items = tuple(item.shifted(-start) for item in self.items if start <= item.span.start < stop)
        answers = None if self.answers is None else self.answers[start:stop]
        return replace(self, input_ids=self.input_ids[start:stop], items=items, unexpanded=None, answers=answers)

    def splice(self, text_embeddings: Tensor) -> Tensor:
        """A copy of [tokens, width] with the items' rows in the placeholders' places. Gradients pass to the rest."""
        if any(item.embedding.deepstack for item in self.items):
            raise PromptError(
                "one tensor of embeddings cannot carry this model's deepstack levels, and without them its answers "
                "are silently wrong; use for_transformers() or for_vllm()"
            )
        widths = {item.embedding.tensor.shape[1] for item in self.items}
        if text_embeddings.shape[:-1] != self.input_ids.shape or widths - {text_embeddings.shape[-1]}:
            wanted = [len(self), *(widths or ["width"])]
            raise PromptError(f"the text embeddings must be {wanted}, not {list(text_embeddings.shape)}")
        spliced = text_embeddings.clone()
        for item in self.items:
            spliced[item.positions] = item.embedding.tensor.to(spliced)
        return spliced

    def __repr__(self) -> str:
        return f"<Prompt of {len(self)} tokens with {[item.embedding for item in self.items]}>"


def check_labels(prompt: Placement, name: str) -> None:
    """With no label the loss is NaN. The first token does not count, since nothing predicts it."""
    if (prompt.labels[1:] == IGNORED).all():
        raise PromptError(
            f'{name} has no token to learn: it needs an "assistant" turn that max_length does not cut off'
        )
