"""What an LM needs besides its token ids. A family overrides the methods in which its LM differs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmproj.spec.config import Modality
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Rule, rule

LookUp = Callable[[Sequence[str], Tensor], Tensor]
"""From the names that one of the LM's tables may have, and ids, to those rows of it."""

VllmItem = Tensor | dict[str, Tensor]


@dataclass(frozen=True)
class Handoff:
    """For an LM that needs only each item's rows in the place of its placeholders."""

    tables: tuple[str, ...] = ("model.language_model.embed_tokens",)
    """The names that its token table may have, give or take any level that is called "model"."""
    model_type: str | None = None
    """That of the transformers model which takes the prompts, if it is only a part of the checkpoint's."""
    sglang_takes_rows: bool = False
    """Whether SGLang is known to generate rightly from the prompt's finished embeddings."""

    def channel(self, modality: Modality) -> Modality | None:
        """The input of transformers' model that takes these rows. With None, a hook puts them in."""
        return None if modality == "audio" else modality

    def encoder_output(self, embeddings: Sequence[Embedding]) -> Any:
        """What the tower of transformers' model would have returned for the items of one channel."""
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        return BaseModelOutputWithPooling(pooler_output=self.pooled(embeddings))

    def pooled(self, embeddings: Sequence[Embedding]) -> Any:
        """The items' rows, in the form of that output."""
        return [each.tensor for each in embeddings]

    def token_inputs(self, token_types: Tensor) -> dict[str, Tensor]:
        """The keywords that tell the LM which tokens are media, if it treats those differently."""
        return {}

    def answer_inputs(self, answers: Tensor | None) -> dict[str, Tensor]:
        """For training: the keywords that tell the LM which tokens are the assistant's. None if that is not known."""
        return {}

    def item_inputs(self, embeddings: Sequence[Embedding]) -> dict[str, Any]:
        """The keywords that describe the items of one channel."""
        return {}

    def text_embeddings(self, look_up: LookUp, ids: Tensor) -> Tensor:
        """What the LM makes of ids before its first layer."""
        return look_up(self.tables, ids)

    def per_layer_inputs(self, look_up: LookUp, ids: Tensor, is_media: Tensor) -> Tensor | None:
        """[tokens, layers, width], for an LM whose layers each take an embedding of their own."""
        return None

    def positions(self, length: int, runs: Sequence[tuple[range, Embedding]]) -> Tensor:
        """The position ids of a prompt in which these runs of tokens are rows of these items."""
        return torch.arange(length)

    @property
    def rule(self) -> Rule | None:
        """That of `positions`. None where it refuses."""
        return rule("sequence", first=int(self.positions(1, [])))

    def vllm_settings(self) -> dict[str, Any]:
        """The keywords without which vLLM's model would differ from transformers'."""
        return {}

    def vllm_facts(self, embedding: Embedding) -> dict[str, Tensor]:
        """What vLLM's model must know of one item besides its rows, to give them positions."""
        return {key: values[0] for key, values in self.item_inputs([embedding]).items()}

    def vllm_lead(self, embedding: Embedding) -> int:
        """How many tokens before an item's first row vLLM's model counts as the item's."""
        return 0

    def vllm_item(self, embedding: Embedding) -> VllmItem | None:
        """One item as vLLM's media input takes it. None if that takes no embeddings for this model."""
        return None

    def vllm_items(self, items: Sequence[Any]) -> Any:
        """Those of one modality, joined as `LLM.generate` takes them."""
        return {key: [item[key] for item in items] for key in items[0]} if isinstance(items[0], dict) else list(items)

    def sglang_images(self, embeddings: Sequence[Embedding]) -> dict[str, Tensor] | None:
        """SGLang's fields for precomputed images. None unless it is known to keep them away from its tower."""
        return None


class PiecesHandoff(Handoff):
    """For an LM that takes all tiles and frames, which are of one size, as one batch of pictures."""

    def channel(self, modality: Modality) -> Modality:
        return "image"

    def pooled(self, embeddings: Sequence[Embedding]) -> Tensor:
        return torch.cat([each.by_piece for each in embeddings])
