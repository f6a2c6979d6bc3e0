"""Clips for transformers' speech models whose decoder attends to the encoder's windows, and takes no prompt."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmproj.errors import PromptError
from mmproj.prompt.engines.transformers import unwrapped
from mmproj.prompt.towers import TowerSample, input_device
from mmproj.spec.embedding import Embedding

_FRAMES_A_SECOND, _FRAMES_A_ROW = 100, 2
"""Of the spectrogram, in which `generate` counts time."""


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
    heard = torch.cat(list(map(_heard, clips))).to(rows.device)
    return {
        "encoder_outputs": BaseModelOutput(rows.unflatten(0, (-1, window))),
        "attention_mask": heard.unflatten(0, (-1, window * _FRAMES_A_ROW)),
        "monitor_progress": _refuse_a_second_pass,
    }


def _heard(clip: Embedding) -> Tensor:
    """1 for each frame that is no padding. The times of words are aligned to those alone."""
    count = math.ceil(round(clip.duration * _FRAMES_A_SECOND, 6))
    return (torch.arange(len(clip) * _FRAMES_A_ROW, device="cpu") < count).int()


def _refuse_a_second_pass(progress: Tensor) -> None:
    """`generate` calls this with how far each row has come.

    After an unfinished segment it would encode again from there. It has no audio, so it would repeat the whole window.
    """
    for row, (frame, frames) in enumerate(progress.tolist()):
        if 0 < frame < frames:
            raise PromptError(
                f"the segments of window {row} end at {frame / _FRAMES_A_SECOND:.2f} s, and the rest would have to be "
                "encoded again. Leave out return_timestamps; return_token_timestamps gives times without that. Or pass "
                "force_unique_generate_call=True, and go on from the last time with encode_audio(start=...)"
            )
