"""Payloads for vLLM and SGLang. A form that an engine would accept and get silently wrong is refused instead."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mmproj.errors import PromptError
from mmproj.prompt.grids import patch_grids, piece_seconds
from mmproj.prompt.prompt import Lm, Prompt
from mmproj.spec.dialect import piece_times
from mmproj.spec.embedding import Embedding


def for_vllm(prompt: Prompt) -> dict[str, Any]:
    lm, embeddings = prompt.lm, [item.embedding for item in prompt.items]
    if not embeddings:
        return {"prompt_token_ids": prompt.input_ids.tolist()}
    if lm.handoff.vllm == "prompt_embeds":
        like = embeddings[0].tensor
        return {
            "prompt_embeds": prompt.splice(torch.zeros(len(prompt), like.shape[1], dtype=like.dtype)),
            "prompt_token_ids": prompt.input_ids.tolist(),
            "prompt_is_token_ids": (prompt.token_types == 0).tolist(),
        }
    _check_vllm(lm)
    if prompt.unexpanded is None:
        raise PromptError("vLLM lays items out itself, so it cannot take a prompt that was cut or given as ids")
    data: dict[str, Any] = {}
    for modality in dict.fromkeys(each.modality for each in embeddings):
        items = [_fields(lm, each) for each in embeddings if each.modality == modality]
        fields: dict[str, Any] = {key: [item[key] for item in items] for key in items[0]}
        if lm.handoff.grids:
            joined = {
                key: torch.cat if key.endswith("_embeds") else torch.stack for key in fields if key != "timestamps"
            }
            fields |= {key: join(fields[key]) for key, join in joined.items()}
        data[modality] = fields if lm.handoff.grids or modality == "audio" else fields[f"{modality}_embeds"]
    return {"prompt_token_ids": prompt.unexpanded.tolist(), "multi_modal_data": data}


def vllm_messages(lm: Lm, messages: Sequence[Mapping[str, Any]], embeddings: Sequence[Embedding]) -> list[Any]:
    remaining = iter(embeddings)

    def part(plain: dict[str, str]) -> dict[str, Any]:
        if plain["type"] == "text":
            return plain
        _check_vllm(lm)
        kind = f"{plain['type']}_embeds"
        fields = {key: _base64(value) for key, value in _fields(lm, next(remaining)).items()}
        return {"type": kind, kind: fields if lm.handoff.grids or kind == "audio_embeds" else fields[kind]}

    return [m if isinstance(m["content"], str) else {**m, "content": list(map(part, m["content"]))} for m in messages]


def _check_vllm(lm: Lm) -> None:
    if lm.handoff.vllm == "prompt_embeds":
        raise PromptError(f"vLLM's chat API takes no embeddings for {lm.model_type}; offline, for_vllm() works")
    if lm.handoff.vllm is None:
        raise PromptError(
            f"vLLM takes no media embeddings for {lm.model_type}, and as prompt_embeds they would silently lose "
            "their token types or positions; use for_transformers()"
        )


def _fields(lm: Lm, embedding: Embedding) -> dict[str, Tensor]:
    """One item, with no batch axis. Deepstack levels lie beside the main one."""
    modality, grids = embedding.modality, lm.handoff.grids
    fields = {f"{modality}_embeds": torch.cat(embedding.levels, dim=1).cpu()}
    if grids:
        fields[f"{modality}_grid_thw"] = patch_grids([embedding], grids)[0]
        if modality == "video" and grids.per_second:
            fields["second_per_grid_ts"] = piece_seconds([embedding], grids)[0]
        if modality == "video" and grids.by_piece:
            fields["timestamps"] = torch.tensor(piece_times(embedding, grids.group), dtype=torch.float64)
    return fields


def _base64(tensor: Tensor) -> str:
    """vLLM's wire format is torch.save, which would write a view's whole storage."""
    torch.save(tensor.clone(), file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


def for_sglang(prompt: Prompt) -> dict[str, Any]:
    lm, embeddings = prompt.lm, [item.embedding for item in prompt.items]
    if not embeddings:
        return {"input_ids": prompt.input_ids.tolist()}
    if not lm.handoff.sglang or any(each.modality != "image" for each in embeddings):
        raise PromptError(
            f"SGLang is not known to take precomputed {embeddings[-1].modality} embeddings for {lm.model_type}, "
            "and may run its tower on them as if they were pixels; use for_transformers() or for_vllm()"
        )
    rows = [each.by_piece if lm.handoff.stacked else each.tensor for each in embeddings]
    data = {"format": "precomputed_embedding", "feature": torch.cat(rows).cpu()}
    if lm.handoff.grids:
        data["image_grid_thw"] = patch_grids(embeddings, lm.handoff.grids)
    return {"input_ids": prompt.input_ids.tolist(), "image_data": [data]}
