"""Payloads for SGLang. A form that it would accept and get silently wrong is refused instead."""

from typing import Any

from mmproj.errors import PromptError
from mmproj.prompt.placement import Placement


def sglang_keywords(prompt: Placement) -> dict[str, Any]:
    """For `Engine.generate`."""
    lm, embeddings = prompt.lm, [item.embedding for item in prompt.items]
    if not embeddings:
        return {"input_ids": prompt.input_ids.tolist()}
    if any(each.modality != "image" for each in embeddings) or not (fields := lm.handoff.sglang_images(embeddings)):
        raise PromptError(
            f"SGLang is not known to take precomputed {embeddings[-1].modality} embeddings for {lm.model_type}, "
            "and may run its tower on them as if they were pixels; use for_transformers() or for_vllm()"
        )
    return {"input_ids": prompt.input_ids.tolist(), "image_data": [{"format": "precomputed_embedding", **fields}]}
