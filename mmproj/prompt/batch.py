"""Prompts padded to one length, as transformers' models take them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mmproj.embedding import Embedding
from mmproj.errors import PromptError
from mmproj.prompt.grids import patch_grids, piece_seconds
from mmproj.prompt.prompt import Prompt

if TYPE_CHECKING:
    from mmproj.prompt.prompter import Prompter

Side = Literal["left", "right"]
IGNORED = -100


@dataclass(frozen=True)
class Batch:
    """Pad on the left to generate, and on the right to train."""

    prompts: Sequence[Prompt]
    padding_side: Side = "left"
    labels: bool = False

    def __post_init__(self) -> None:
        if self.padding_side not in ("left", "right"):
            raise PromptError(f'padding_side must be "left" or "right", not {self.padding_side!r}')
        if len({prompt.lm.checkpoint.files.name for prompt in self.prompts}) != 1:
            raise PromptError("a batch takes one or more prompts of one model")

    def for_transformers(self, model: Any) -> dict[str, Any]:
        """The keywords for one call of `model.generate` or `model`, which may change them. Its tower is not run."""
        lm, table = self.prompts[0].lm, model.get_input_embeddings()
        widths = {item.embedding.tensor.shape[1] for prompt in self.prompts for item in prompt.items}
        if model.config.model_type != lm.model_type or widths - {table.embedding_dim}:
            raise PromptError(
                f"these prompts are for {lm.checkpoint.files.name}, a {lm.model_type} model, "
                f"and not for this {model.config.model_type} model of width {table.embedding_dim}"
            )
        inputs = {
            "input_ids": self._padded([self._ids(prompt) for prompt in self.prompts], lm.pad),
            "attention_mask": self._padded([torch.ones_like(prompt.input_ids) for prompt in self.prompts]),
            **self._grids(),
        }
        if lm.handoff.token_types:
            inputs[lm.handoff.token_types] = self._padded([prompt.token_types for prompt in self.prompts])
        if self.labels:
            inputs["labels"] = self._padded(list(map(_labels, self.prompts)), IGNORED)
        device = table.weight.device
        inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
        if not widths:
            return inputs
        if lm.handoff.channels:
            return {**inputs, "mm_encoder_outputs": self._encoder_outputs(device, model.dtype)}
        return {**inputs, "inputs_embeds": self._spliced(table(inputs["input_ids"]))}

    def _padded(self, rows: list[Tensor], value: int = 0) -> Tensor:
        return pad_sequence(rows, batch_first=True, padding_value=value, padding_side=self.padding_side)

    @staticmethod
    def _ids(prompt: Prompt) -> Tensor:
        """An item that goes in by another modality's input takes that one's placeholder."""
        ids, lm = prompt.input_ids.clone(), prompt.lm
        for item in prompt.items:
            ids[item.positions] = lm.tokens[lm.handoff.channels.get(modality := item.embedding.modality, modality)]
        return ids

    def _by_channel(self) -> dict[str, list[Embedding]]:
        found: dict[str, list[Embedding]] = {}
        for prompt in self.prompts:
            for embedding in (item.embedding for item in prompt.items):
                found.setdefault(prompt.lm.handoff.channels[embedding.modality], []).append(embedding)
        return found

    def _grids(self) -> dict[str, Tensor]:
        if (grids := self.prompts[0].lm.handoff.grids) is None:
            return {}
        channels = self._by_channel()
        inputs = {f"{name}_grid_thw": patch_grids(embeddings, grids) for name, embeddings in channels.items()}
        if grids.per_second and "video" in channels:
            inputs["second_per_grid_ts"] = piece_seconds(channels["video"], grids)
        return inputs

    def _encoder_outputs(self, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        from transformers.modeling_outputs import BaseModelOutputWithPooling
        from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

        def output(embeddings: list[Embedding]) -> Any:
            embeddings = [each.map(lambda level: level.to(device, dtype)) for each in embeddings]
            rows: Any = [each.tensor for each in embeddings]
            if self.prompts[0].lm.handoff.stacked:
                rows = torch.cat([each.by_piece for each in embeddings])
            if not embeddings[0].deepstack:
                return BaseModelOutputWithPooling(pooler_output=rows)
            levels = [list(level) for level in zip(*(each.deepstack for each in embeddings), strict=True)]
            return BaseModelOutputWithDeepstackFeatures(pooler_output=rows, deepstack_features=levels)

        return {name: output(embeddings) for name, embeddings in self._by_channel().items()}

    def _spliced(self, text: Tensor) -> Tensor:
        rows = []
        for prompt, row in zip(self.prompts, text, strict=True):
            start = len(row) - len(prompt) if self.padding_side == "left" else 0
            stop = start + len(prompt)
            rows.append(torch.cat([row[:start], prompt.splice(row[start:stop]), row[stop:]]))
        return torch.stack(rows)


def _labels(prompt: Prompt) -> Tensor:
    learnt = prompt.token_types == 0
    return prompt.input_ids.masked_fill(~(learnt if prompt.answers is None else learnt & prompt.answers), IGNORED)


@dataclass(frozen=True)
class Collator:
    """From conversations, or rows that have "messages", to a Batch with labels. It can go to DataLoader workers."""

    prompter: "Prompter"
    padding_side: Side = "right"
    options: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, examples: Sequence[Any]) -> Batch:
        conversations = (each["messages"] if isinstance(each, Mapping) else each for each in examples)
        prompts = [self.prompter.prepare(each, add_generation_prompt=False, **self.options) for each in conversations]
        return Batch(prompts, self.padding_side, labels=True)
