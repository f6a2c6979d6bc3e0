"""A prompt: token ids, and the embeddings that belong among them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from mmproj.checkpoint import Checkpoint
from mmproj.errors import PromptError
from mmproj.prompt.towers import TowerSample
from mmproj.spec.dialect import Handoff
from mmproj.spec.embedding import Embedding

TOKEN_TYPES = {"image": 1, "video": 2, "audio": 3}


class Placed(NamedTuple):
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
class Prompt:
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

    def truncated(self, max_length: int, drop: Literal["start", "end"] = "end") -> Prompt:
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

    def for_transformers(self, model: Any) -> dict[str, Any]:
        """The keywords for one call of `model.generate` or `model`. Its own tower is not run."""
        from mmproj.prompt.batch import Batch

        return Batch([self]).for_transformers(model)

    def embedded(self, dtype: torch.dtype | None = None) -> Any:
        """The LM's finished input, from the rows of its token table that the prompt uses. No LM is loaded."""
        from mmproj.prompt.engines.embedded import embedded

        return embedded(self, dtype)

    def for_vllm(self) -> dict[str, Any]:
        """The prompt for vLLM's `LLM.generate`."""
        from mmproj.prompt.engines.vllm import for_vllm

        return for_vllm(self)

    def for_sglang(self) -> dict[str, Any]:
        """The keywords for SGLang's `Engine.generate`."""
        from mmproj.prompt.engines.vllm import for_sglang

        return for_sglang(self)

    def __repr__(self) -> str:
        return f"<Prompt of {len(self)} tokens with {[item.embedding for item in self.items]}>"
