"""Payloads for vLLM. A form that it would accept and get silently wrong is refused instead."""

import base64
import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from mmproj.errors import PromptError
from mmproj.prompt.engines.host import on_the_host
from mmproj.prompt.placement import Lm, Placement
from mmproj.spec.embedding import Embedding


@on_the_host()
def vllm_prompt(prompt: Placement) -> dict[str, Any]:
    """For `LLM.generate`: the items as media where vLLM takes them so, and else as finished embeddings."""
    handoff, by_modality = prompt.lm.handoff, defaultdict(list)
    if not prompt.items:
        return {"prompt_token_ids": prompt.input_ids.tolist()}
    for embedding in (item.embedding for item in prompt.items):
        if (item := handoff.vllm_item(embedding)) is None:
            return _as_prompt_embeds(prompt)
        by_modality[embedding.modality].append(item)
    if prompt.unexpanded is None:
        raise PromptError("vLLM lays items out itself, so it cannot take a prompt that was cut or given as ids")
    data = {modality: handoff.vllm_items(items) for modality, items in by_modality.items()}
    return {"prompt_token_ids": prompt.unexpanded.tolist(), "multi_modal_data": data}


def _as_prompt_embeds(prompt: Placement) -> dict[str, Any]:
    like = prompt.items[0].embedding
    if not _needs_rows_alone(prompt.lm, like):
        _refuse(prompt.lm)
    return {
        "prompt_embeds": prompt.splice(torch.zeros(len(prompt), like.tensor.shape[1], dtype=like.tensor.dtype)),
        "prompt_token_ids": prompt.input_ids.tolist(),
        "prompt_is_token_ids": (prompt.token_types == 0).tolist(),
    }


@on_the_host()
def vllm_messages(lm: Lm, messages: Sequence[Mapping[str, Any]], embeddings: Sequence[Embedding]) -> list[Any]:
    """For the chat API: plain messages, with the embeddings in the place of their media parts."""
    remaining = iter(embeddings)

    def part(plain: dict[str, str]) -> dict[str, Any]:
        if plain["type"] == "text":
            return plain
        if (item := lm.handoff.vllm_item(embedding := next(remaining))) is None:
            if _needs_rows_alone(lm, embedding):
                raise PromptError(f"vLLM's chat API takes no embeddings for {lm.model_type}; use mmproj.generate")
            _refuse(lm)
        kind = f"{plain['type']}_embeds"
        return {"type": kind, kind: _base64(item) if isinstance(item, Tensor) else {k: _base64(item[k]) for k in item}}

    return [m if isinstance(m["content"], str) else {**m, "content": list(map(part, m["content"]))} for m in messages]


def _needs_rows_alone(lm: Lm, embedding: Embedding) -> bool:
    return not lm.handoff.token_inputs(torch.empty(0)) and not lm.handoff.item_inputs([embedding])


def _refuse(lm: Lm) -> NoReturn:
    raise PromptError(
        f"vLLM takes no media embeddings for {lm.model_type}, and as prompt_embeds they would silently lose "
        "their token types or positions; use mmproj.generate"
    )


def _base64(tensor: Tensor) -> str:
    """vLLM's wire format is torch.save, which would write a view's whole storage."""
    torch.save(tensor.clone(), file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()
