"""Hooks that let a torch module take prompts where it has no input for them. Other calls pass them unchanged."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mmproj.errors import PromptError

Call = tuple[tuple[Any, ...], dict[str, Any]]

ROWS_WERE_CUT = (
    "the media have fewer rows than the ids have placeholders. A trainer cuts every tensor of a streamed data set's "
    'batches to the batch size, unless it is given accelerator_config={"dispatch_batches": False}'
)


def install(module: nn.Module, hook: Callable[..., Call | None]) -> None:
    if hook not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(hook, with_kwargs=True)


def take_audio_rows(base: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Call | None:
    """For an audio LM, which takes no embeddings: put them in as it would put its tower's.

    Finished `inputs_embeds` would not do. They go wrong where generating adds guessed tokens to the first step, and
    their lookup would lie outside the call that DDP and offloading watch.
    """
    if "audio" not in (outputs := dict(named.get("mm_encoder_outputs") or {})):
        return None
    # Some models refuse ids beside embeddings. Those that work out positions need both.
    replaced = {"mm_encoder_outputs", "input_features"}
    replaced |= set() if hasattr(base, "get_rope_index") else {"input_ids"}
    rest = {name: value for name, value in named.items() if name not in replaced}
    (text, is_audio), by_prompt = _text_and_places(base, named), outputs.pop("audio").pooler_output
    rest |= {"mm_encoder_outputs": outputs} if outputs else {}
    if int(is_audio.sum()) != sum(map(len, by_prompt)):
        # Beams repeat each prompt. A guessed or generated token may be a placeholder too, and has no row.
        by_prompt = [rows for rows in by_prompt for _ in range(len(text) // len(by_prompt))]
        by_prompt = [_not_yet_read(*each, named) for each in zip(by_prompt, is_audio.sum(1).tolist(), strict=True)]
        has_row = is_audio.cumsum(1) <= torch.tensor([[len(rows)] for rows in by_prompt], device=text.device)
        if ((is_audio & has_row)[:, :-1] & ~has_row[:, 1:]).any():  # the rows end in the middle of a clip
            raise PromptError(ROWS_WERE_CUT)
        is_audio &= has_row
    return args, rest | {"inputs_embeds": text.masked_scatter(is_audio[..., None], torch.cat(by_prompt).to(text))}


def _text_and_places(base: Any, named: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The text's embeddings, and where its placeholders are. Prompt tuning gives the first in the place of ids."""
    table, token = base.get_input_embeddings(), base.config.audio_token_id
    if (ids := named.get("input_ids")) is None:
        text = named["inputs_embeds"]
        return text, (text == table(torch.tensor(token, device=text.device))).all(-1)
    text = table(ids)
    return text, ids.to(text.device) == token


def _not_yet_read(rows: Tensor, placeholders: int, named: dict[str, Any]) -> Tensor:
    """A call that goes on from a cache has only the prompt's last ids, which stand for its last rows."""
    from transformers import Cache

    if placeholders >= len(rows):
        return rows
    if not any(isinstance(each, Cache) and each.get_seq_length() for each in named.values()):
        raise PromptError(
            f"the ids hold {placeholders} placeholders for {len(rows)} rows of audio; cut a prompt with truncate="
        )
    return rows[len(rows) - placeholders :]


def keep_last_rows(base: Any, args: tuple[Any, ...], named: dict[str, Any], output: Any) -> None:
    """For a trainer with a head of its own, such as TRL's. It hands `logits_to_keep` to a base that ignores it."""
    if isinstance(kept := named.get("logits_to_keep"), int) and hasattr(output, "last_hidden_state"):
        output.last_hidden_state = output.last_hidden_state[:, -kept:]


def take_own_share(model: nn.Module, args: tuple[Any, ...], named: dict[str, Any]) -> Call | None:
    """For DataParallel, which cuts every tensor into equal parts. Each replica picks its own prompts' media instead."""
    if "mmproj_media" not in named:
        return None
    rest = dict(named)
    media_of, numbers = rest.pop("mmproj_media"), rest.pop("mmproj_prompts")
    return args, rest | media_of(numbers.tolist(), numbers.device)
