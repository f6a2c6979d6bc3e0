"""A prompt as the request that vLLM's token API takes, and what comes back."""

from collections import defaultdict
from typing import Any, NamedTuple

from mmproj.errors import PromptError
from mmproj.prompt.placement import Placement
from mmproj.serving.vllm.parcels import FIELD, packed

_NO_FACTS = "gA=="
"""An empty map, in MessagePack and base64. The connector works out an item's facts from its embedding."""

UNUSABLE = (
    "vLLM failed this prompt, as it does when an embedding is missing from its stores, is of another model, "
    "or is too long for one step; its log has the cause"
)
NO_CONNECTOR = "this vLLM was started without mmproj's settings; see mmproj.vllm_settings, or the command `mmproj vllm`"


class Answer(NamedTuple):
    """What `generate` gives for one prompt.

    Attributes:
        text: What the model wrote.
        token_ids: The same, as tokens.
        finish_reason: "stop" or "length".
        logprobs: With `logprobs=N`: for each token, the log-probabilities of the N likeliest ids, and of its own.
    """

    text: str
    token_ids: list[int]
    finish_reason: str
    logprobs: list[dict[int, float]]


def request_for(prompt: Placement) -> dict[str, Any]:
    """The body for /inference/v1/generate, less the sampling."""
    if not isinstance(prompt, Placement):
        raise PromptError(f"generate takes the prompts that `prepare` makes, not {type(prompt).__name__}")
    features: dict[str, Any] = {name: defaultdict(list) for name in ("mm_hashes", "mm_placeholders", "mm_metadata")}
    parcels = {}
    for item in prompt.items:
        prompt.lm.handoff.vllm_facts(item.embedding)  # a refusal shows here, and not only in the engine's log
        (key, parcel), modality, rows = packed(item.embedding), item.embedding.modality, set(item.positions)
        span = range(item.runs[0].start - prompt.lm.handoff.vllm_lead(item.embedding), item.runs[-1].stop)
        is_embed = None if len(span) == len(rows) else [position in rows for position in span]
        parcels[key] = parcel
        features["mm_hashes"][modality].append(key)
        features["mm_placeholders"][modality].append({"offset": span.start, "length": len(span), "is_embed": is_embed})
        features["mm_metadata"][modality].append(_NO_FACTS)
    media = {"features": features, "ec_transfer_params": {FIELD: parcels}} if parcels else {}
    return {"token_ids": prompt.input_ids.tolist(), **media}
