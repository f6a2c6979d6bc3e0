"""Run mmproj's payloads through vLLM's own input parsing. No model is run, so it needs no GPU.

In an environment that has both vllm and mmproj:  python tools/check_vllm.py CHECKPOINT...
"""

import json
import os
import sys

os.environ["VLLM_NO_USAGE_STATS"] = "1"

import numpy as np
import torch
from vllm.config import DeviceConfig, ModelConfig, VllmConfig
from vllm.renderers import ChatParams, renderer_from_config

import mmproj


def media(modality, number):
    noise = np.random.default_rng(number)
    if modality == "audio":
        return noise.uniform(-0.3, 0.3, 9000 * (number + 1)), 16_000
    frames = noise.integers(0, 256, (9 + 4 * number, 64 + 60 * number, 96, 3), np.uint8)
    return (frames, 2.5) if modality == "video" else frames[0]


def renderer_for(model):
    config = ModelConfig(model, dtype="float32", max_model_len=2048, enable_mm_embeds=True, enable_prompt_embeds=True)
    return renderer_from_config(VllmConfig(model_config=config, device_config=DeviceConfig("cpu")))


def with_outer_delimiters(prompt):
    """Around a video of timestamped pieces, vLLM keeps the template's delimiters, as it does when given pixels."""
    ids = prompt.input_ids.tolist()
    for item in reversed(prompt.items):
        if item.embedding.modality == "video" and hasattr(prompt.lm.handoff, "piece_times"):
            start, end = ids[item.runs[0].start - 1], ids[item.runs[0].stop]
            ids[item.span.start : item.span.stop] = [start, *ids[item.span.start : item.span.stop], end]
    return ids


def compare(parsed, prompt, payload):
    """What vLLM made of a payload must be our ids, with our rows and side facts on the right item."""
    if parsed["prompt_token_ids"] not in (prompt.input_ids.tolist(), with_outer_delimiters(prompt)):
        return "OTHER IDS"
    if "prompt_embeds" in payload:
        rows = parsed["prompt_embeds"][~torch.tensor(parsed["is_token_ids"])]
        return "ok" if rows.equal(torch.cat([item.embedding.tensor for item in prompt.items])) else "OTHER ROWS"
    for modality, items in parsed["mm_kwargs"].items():
        ours, given = (
            [i.embedding for i in prompt.items if i.embedding.modality == modality],
            payload["multi_modal_data"][modality],
        )
        for number, (item, embedding) in enumerate(zip(items, ours, strict=True)):
            if not item[f"{modality}_embeds"].data.equal(torch.cat([embedding.tensor, *embedding.deepstack], 1)):
                return "OTHER ROWS"
            for key in given.keys() - {f"{modality}_embeds"} if isinstance(given, dict) else ():
                if key not in item or not torch.as_tensor(item[key].data).double().allclose(
                    given[key][number].double()
                ):
                    return f"OTHER {key}"
    return "ok"


def check(model):
    front, renderer = mmproj.load(model, device="cpu", dtype="float32"), renderer_for(model)
    for modality in front.modalities:
        for count in (1, 2):
            parts = [front.encode(modality, media(modality, number)) for number in range(count)]
            messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]
            prompt = front.prepare(messages)

            def offline(prompt=prompt):
                return renderer.render_cmpl([prompt.for_vllm()], skip_mm_cache=True)[0]

            def chat(messages=messages):
                wire = json.loads(json.dumps(front.for_vllm_chat(messages)))
                how = ChatParams(chat_template_kwargs={"add_generation_prompt": True, "tokenize": False})
                return renderer.render_chat([wire], how, skip_mm_cache=True)[1][0]

            for parse in (offline, chat):
                try:
                    verdict = compare(parse(), prompt, prompt.for_vllm())
                except mmproj.PromptError:
                    verdict = "refused by mmproj"
                except Exception as error:
                    verdict = f"REJECTED: {error!r:.300}"
                print(f"{front.config.model_type:14} {count} {modality:6} {parse.__name__:8} {verdict}")


if __name__ == "__main__":
    for model in sys.argv[1:]:
        check(model)
