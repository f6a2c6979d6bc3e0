"""Prompts padded to one length, as transformers' models take them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mmproj.errors import PromptError
from mmproj.prompt.engines import hooks
from mmproj.prompt.grids import patch_grids, piece_seconds
from mmproj.prompt.prompt import Prompt
from mmproj.prompt.towers import input_device
from mmproj.spec.embedding import Embedding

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
        for number, prompt in enumerate(self.prompts if self.labels else ()):
            check_labels(prompt, f"row {number}")

    def for_transformers(self, model: Any) -> dict[str, Any]:
        """The keywords for one call of `model.generate` or `model`, which may change them. Its tower is not run.

        The model may be wrapped, as by PEFT or DDP. One whose tower is not the front end's is refused.
        """
        from transformers import PreTrainedModel

        lm, wrapper = self.prompts[0].lm, model
        model = next((each for each in wrapper.modules() if isinstance(each, PreTrainedModel)), wrapper)
        width = model.config.get_text_config().hidden_size
        widths = {item.embedding.tensor.shape[1] for prompt in self.prompts for item in prompt.items}
        if model.config.model_type != lm.model_type or widths - {width}:
            raise PromptError(
                f"these prompts are for {lm.checkpoint.files.name}, a {lm.model_type} model, "
                f"and not for this {model.config.model_type} model of width {width}"
            )
        inputs = {
            "input_ids": self._padded([self._ids(prompt) for prompt in self.prompts], lm.pad),
            "attention_mask": self._padded([torch.ones_like(prompt.input_ids) for prompt in self.prompts]),
        }
        if lm.handoff.token_types:
            inputs[lm.handoff.token_types] = self._padded([prompt.token_types for prompt in self.prompts])
        if self.labels:
            inputs["labels"] = self._padded(list(map(_labels, self.prompts)), IGNORED)
        device, dtype = input_device(model), model.dtype
        inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
        if not widths:
            return inputs
        lm.tower.check(model)
        if not lm.handoff.channels:
            hooks.install(model.base_model, hooks.take_audio_rows)
        if not (isinstance(wrapper, nn.DataParallel) and len(wrapper.device_ids) > 1):
            return inputs | self._media(device, dtype)

        def media_of(numbers: list[int], device: torch.device) -> dict[str, Any]:
            return replace(self, prompts=[self.prompts[number] for number in numbers])._media(device, dtype)

        hooks.install(wrapper.module, hooks.take_own_share)
        return inputs | {"mmproj_media": media_of, "mmproj_prompts": torch.arange(len(self.prompts), device=device)}

    def _media(self, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        if not any(prompt.items for prompt in self.prompts):
            return {}
        grids = {name: tensor.to(device) for name, tensor in self._grids().items()}
        return {**grids, "mm_encoder_outputs": self._encoder_outputs(device, dtype)}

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

        if self.prompts[0].lm.handoff.channels:
            return {name: output(embeddings) for name, embeddings in self._by_channel().items()}
        # For `hooks.take_audio_rows`: one tensor for each prompt.
        clips = [[item.embedding.tensor.to(device, dtype) for item in prompt.items] for prompt in self.prompts]
        none = next(filter(None, clips))[0][:0]
        return {"audio": BaseModelOutputWithPooling(pooler_output=[torch.cat([none, *rows]) for rows in clips])}


def check_labels(prompt: Prompt, name: str) -> None:
    """With no label the loss is NaN. The first token does not count, since nothing predicts it."""
    if (_labels(prompt)[1:] == IGNORED).all():
        raise PromptError(
            f'{name} has no token to learn: it needs an "assistant" turn that max_length does not cut off'
        )


def _labels(prompt: Prompt) -> Tensor:
    learnt = prompt.token_types == 0
    return prompt.input_ids.masked_fill(~(learnt if prompt.answers is None else learnt & prompt.answers), IGNORED)
