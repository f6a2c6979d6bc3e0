"""Prompts and batches of them, with a method for each engine that takes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mmproj.errors import PromptError
from mmproj.prompt.engines.embedded import Embedded, embedded
from mmproj.prompt.engines.sglang import sglang_keywords
from mmproj.prompt.engines.transformers import Side, keywords_for
from mmproj.prompt.engines.vllm import vllm_prompt
from mmproj.prompt.placement import Placement, check_labels


class Prompt(Placement):
    """One conversation as token ids, with the embeddings that belong among them. `prepare` makes one.

    Attributes:
        input_ids: [tokens], with a placeholder for each row of each item. `len` gives the tokens.
        items: Each embedding, with its place among them.

    Example:
        prompt = front.prepare([{"role": "user", "content": [photo, "What is this?"]}])
        tokens = model.generate(**prompt.for_transformers(model))[0, len(prompt) :]
    """

    def for_transformers(self, model: Any) -> dict[str, Any]:
        """The keywords for one call of `model.generate` or `model`. See `Batch.for_transformers`."""
        return Batch([self]).for_transformers(model)

    def embedded(self, dtype: torch.dtype | None = None) -> Embedded:
        """The LM's finished input, from the rows of its token table that the prompt uses. No LM is loaded.

        Args:
            dtype: By default that of the embeddings, or in a prompt without any, that of the table.

        Raises:
            PromptError: If the LM takes further levels, which this form cannot carry.
            CheckpointError: If the checkpoint has no token table of floats.
        """
        return embedded(self._with_rows(), dtype)

    def for_vllm(self) -> dict[str, Any]:
        """The prompt for vLLM's `LLM.generate`. Raises PromptError if vLLM could not take it faithfully."""
        return vllm_prompt(self._with_rows())

    def for_sglang(self) -> dict[str, Any]:
        """The fields of a request to SGLang. Raises PromptError if SGLang could not take it faithfully."""
        return sglang_keywords(self._with_rows())

    def _with_rows(self) -> "Prompt":
        if any(item.embedding.tensor.is_meta for item in self.items):
            raise PromptError("an outline has no rows, so only mmproj.generate takes one; give store[key] itself")
        return self


@dataclass(frozen=True)
class Batch:
    """Prompts of one model, to be padded to one length.

    Args:
        prompts: One or more.
        padding_side: "left" to generate, and "right" to train.
        labels: Give the model labels too. Padding and media get none.

    Raises:
        PromptError: If the prompts are of several models, or if labels are wanted and one has nothing to learn.
    """

    prompts: Sequence[Prompt]
    padding_side: Side = "left"
    labels: bool = False

    def __post_init__(self) -> None:
        if self.padding_side not in ("left", "right"):
            raise PromptError(f'padding_side must be "left" or "right", not {self.padding_side!r}')
        if len({prompt.lm.checkpoint.files.name for prompt in self.prompts}) != 1:
            raise PromptError("a batch takes one or more prompts of one model")
        for number, prompt in enumerate(self.prompts if self.labels else ()):
            check_labels(prompt, f"row {number}")

    def for_transformers(self, model: Any) -> dict[str, Any]:
        """The keywords for one call of `model.generate` or `model`, which may change them. Its tower is not run.

        Args:
            model: A transformers model. It may be wrapped, as by PEFT or DDP.

        Raises:
            PromptError: If it is another model, or its tower has an adapter or other weights than the front end's.
        """
        return keywords_for(model, [each._with_rows() for each in self.prompts], self.padding_side, self.labels)
