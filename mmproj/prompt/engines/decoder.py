"""Clips for transformers' speech models whose decoder attends to the encoder's windows, and takes no prompt."""

from collections.abc import Sequence
from typing import Any

import torch

from mmproj.errors import PromptError
from mmproj.prompt.engines.transformers import unwrapped
from mmproj.prompt.towers import TowerSample, input_device
from mmproj.spec.embedding import Embedding


def decoder_keywords(wrapper: Any, clips: Sequence[Embedding], model_type: str, tower: TowerSample) -> dict[str, Any]:
    from transformers.modeling_outputs import BaseModelOutput

    model = unwrapped(wrapper)
    if model.config.model_type != model_type or not model.config.is_encoder_decoder:
        raise PromptError(
            f"these clips are for {model_type}, and this is a {model.config.model_type} model"
            if model.config.is_encoder_decoder
            else "this model takes its media in a prompt; use prepare() and for_transformers()"
        )
    window, width = model.config.max_source_positions, model.config.hidden_size
    for number, clip in enumerate(clips):
        is_trimmed = clip.settings.get("features") or clip.settings.get("audio.trim_padding")
        if is_trimmed or len(clip) % window or clip.tensor.shape[1] != width:
            raise PromptError(
                f"clip {number} is not whole windows of {window} rows of {width}, which is all that this decoder reads "
                "rightly; encode it again without trim_padding, features or a projector"
            )
    tower.check(model)
    rows = torch.cat([clip.tensor.to(input_device(model), model.dtype) for clip in clips])
    return {"encoder_outputs": BaseModelOutput(rows.unflatten(0, (-1, window)))}
