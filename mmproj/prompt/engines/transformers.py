"""Prompts padded to one length, as transformers' models take them."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mmproj.errors import PromptError
from mmproj.prompt.engines import hooks
from mmproj.prompt.engines.host import on_the_host
from mmproj.prompt.placement import IGNORED, Lm, Placement
from mmproj.prompt.towers import input_device
from mmproj.spec.embedding import Embedding

Side = Literal["left", "right"]


def keywords_for(wrapper: Any, prompts: Sequence[Placement], side: Side, labels: bool) -> dict[str, Any]:
    """For one call of a transformers model, which may be wrapped."""
    lm, model = prompts[0].lm, unwrapped(wrapper)
    embeddings = [item.embedding for prompt in prompts for item in prompt.items]
    check_fits(model, lm, {each.tensor.shape[1] for each in embeddings})
    device, dtype = input_device(model), model.dtype
    inputs = {name: tensor.to(device) for name, tensor in token_keywords(prompts, side, labels).items()}
    if not embeddings:
        return inputs
    lm.tower.check(model)
    if not all(lm.handoff.channel(each.modality) for each in embeddings):
        hooks.install(model.base_model, hooks.take_audio_rows)
    if not (isinstance(wrapper, nn.DataParallel) and len(wrapper.device_ids) > 1):
        return inputs | media_keywords(prompts, device, dtype)

    def media_of(numbers: list[int], device: torch.device) -> dict[str, Any]:
        return media_keywords([prompts[number] for number in numbers], device, dtype)

    hooks.install(wrapper.module, hooks.take_own_share)
    return inputs | {"mmproj_media": media_of, "mmproj_prompts": torch.arange(len(prompts), device=device)}


def unwrapped(wrapper: Any) -> Any:
    """The transformers model within PEFT's, DDP's or any other wrapper."""
    from transformers import PreTrainedModel

    return next((each for each in wrapper.modules() if isinstance(each, PreTrainedModel)), wrapper)


def check_fits(model: Any, lm: Lm, widths: set[int]) -> None:
    width = model.config.get_text_config().hidden_size
    if model.config.model_type != (wanted := lm.handoff.model_type or lm.model_type) or widths - {width}:
        raise PromptError(
            f"these prompts are for {lm.checkpoint.files.name}, a {wanted} model, "
            f"and not for this {model.config.model_type} model of width {width}"
        )


def token_keywords(prompts: Sequence[Placement], side: Side, labels: bool) -> dict[str, Tensor]:
    """Those that have a value for each token, on the host."""

    def padded(rows: list[Tensor], value: int = 0) -> Tensor:
        return pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)

    lm = prompts[0].lm
    inputs = {
        "input_ids": padded(list(map(_ids, prompts)), lm.pad),
        "attention_mask": padded([torch.ones_like(prompt.input_ids) for prompt in prompts]),
        **lm.handoff.token_inputs(padded([prompt.token_types for prompt in prompts])),
    }
    answers = [prompt.answers for prompt in prompts if prompt.answers is not None]
    if labels or answers:
        inputs |= lm.handoff.answer_inputs(padded(answers) if len(answers) == len(prompts) else None)
    return inputs | {"labels": padded([prompt.labels for prompt in prompts], IGNORED)} if labels else inputs


def _ids(prompt: Placement) -> Tensor:
    """An item that goes in by another modality's input takes that one's placeholder."""
    ids, lm = prompt.input_ids.clone(), prompt.lm
    for item in prompt.items:
        ids[item.positions] = lm.tokens[lm.handoff.channel(item.embedding.modality) or item.embedding.modality]
    return ids


@on_the_host()
def media_keywords(prompts: Sequence[Placement], device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Those that carry the items' rows, and describe them."""
    from transformers.modeling_outputs import BaseModelOutputWithPooling

    handoff, inputs, outputs = prompts[0].lm.handoff, dict[str, Any](), dict[str, Any]()

    def taken_by(channel: str | None, prompt: Placement) -> list[Embedding]:
        own = (item.embedding for item in prompt.items if handoff.channel(item.embedding.modality) == channel)
        return [each.map(lambda level: level.to(device, dtype)) for each in own]

    for channel in {handoff.channel(item.embedding.modality) for prompt in prompts for item in prompt.items}:
        by_prompt = [taken_by(channel, prompt) for prompt in prompts]
        embeddings = [each for own in by_prompt for each in own]
        for name, value in handoff.item_inputs(embeddings).items():
            inputs[name] = value.to(device) if isinstance(value, Tensor) else value
        if channel is not None:
            outputs[channel] = handoff.encoder_output(embeddings)
        else:  # the hook takes one tensor for each prompt
            rows: Any = [torch.cat([embeddings[0].tensor[:0], *(each.tensor for each in own)]) for own in by_prompt]
            outputs["audio"] = BaseModelOutputWithPooling(pooler_output=rows)
    return inputs | {"mm_encoder_outputs": outputs} if outputs else {}
