"""Payloads for SGLang. A form that it would accept and get silently wrong is refused instead."""

from typing import Any

import torch

from mmproj.errors import PromptError
from mmproj.prompt.engines.embedded import embedded
from mmproj.prompt.engines.host import on_the_host
from mmproj.prompt.placement import Placement


@on_the_host()
def sglang_keywords(prompt: Placement) -> dict[str, Any]:
    """Fields of its GenerateReqInput."""
    lm, embeddings = prompt.lm, [item.embedding for item in prompt.items]
    if not embeddings:
        return {"input_ids": prompt.input_ids.tolist()}
    are_pictures = all(each.modality == "image" for each in embeddings)
    if are_pictures and lm.handoff.sglang_takes_rows:
        return {"input_embeds": embedded(prompt, torch.float32).inputs_embeds.tolist()}
    if not are_pictures or not (fields := lm.handoff.sglang_images(embeddings)):
        raise PromptError(
            f"SGLang is not known to take precomputed {embeddings[-1].modality} embeddings for {lm.model_type}, "
            "and may crash on them or answer wrongly; use mmproj.generate with vLLM, or for_transformers()"
        )
    return {"input_ids": prompt.input_ids.tolist(), "image_data": [{"format": "precomputed_embedding", **fields}]}
