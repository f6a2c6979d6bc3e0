"""A model's keywords for a trainer. They are made in DataLoader workers, which have no model and no GPU."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from mmproj.errors import PromptError
from mmproj.prompt.engines import hooks
from mmproj.prompt.engines.transformers import Side, check_fits, media_keywords, token_keywords, unwrapped
from mmproj.prompt.placement import IGNORED, Lm, Placement
from mmproj.prompt.towers import TowerSample

Keywords = Callable[[Sequence[Placement], Side], dict[str, Any]]


class EncoderOutput(OrderedDict[str, Any]):
    """Reads as transformers' output classes do. Those refuse `update`, so a DataLoader could not pin their memory.

    FSDP rebuilds a model's inputs as it casts them. It keeps the class of an ordered dict, and not that of a plain one.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


class _Guard:
    """A hook for what a trainer may do to the model or to a batch, after its collator was made."""

    def __init__(self, lm: Lm) -> None:
        self._unchecked: TowerSample | None = lm.tower
        self._tokens = {name: token for name, token in lm.tokens.items() if lm.handoff.channel(name)}  # type: ignore[arg-type]

    def __call__(self, base: Any, args: tuple[Any, ...], named: dict[str, Any]) -> None:
        outputs, ids = named.get("mm_encoder_outputs") or {}, args[0] if args else named.get("input_ids")
        if not any(isinstance(each, EncoderOutput) for each in outputs.values()):
            return
        if getattr(base, "_is_replica", False):
            raise PromptError(
                "DataParallel would give each GPU the wrong media; start the script with torchrun, "
                "or show it one GPU with CUDA_VISIBLE_DEVICES"
            )
        if ids is not None and (channels := outputs.keys() & self._tokens.keys()):
            rows = sum(each.shape[:-1].numel() for name in channels for each in outputs[name].pooler_output)
            if torch.isin(ids, ids.new_tensor([self._tokens[name] for name in channels])).sum() > rows:
                raise PromptError(hooks.ROWS_WERE_CUT)
        if self._unchecked is not None:
            self._unchecked.check(base)
            self._unchecked = None


def training_keywords(wrapper: Any, lm: Lm, short_logits: bool) -> Keywords:
    """Check a model and ready it, once. The function that results holds no reference to it."""
    model = unwrapped(wrapper)
    check_fits(model, lm, set())
    lm.tower.check(model)
    if short_logits and "logits_to_keep" not in inspect.signature(model.forward).parameters:
        raise PromptError(f"{type(model).__name__} always computes all its logits; leave short_logits out")
    if not all(map(lm.handoff.channel, lm.tokens)):  # type: ignore[arg-type]
        hooks.install(model.base_model, hooks.take_audio_rows)
    if short_logits:
        model.base_model.register_forward_hook(hooks.keep_last_rows, with_kwargs=True)
    model.base_model.register_forward_pre_hook(_Guard(lm), with_kwargs=True, prepend=True)
    return partial(_keywords, model.dtype, short_logits)


def _keywords(dtype: torch.dtype, short_logits: bool, prompts: Sequence[Placement], side: Side) -> dict[str, Any]:
    inputs: dict[str, Any] = token_keywords(prompts, side, labels=True) | media_keywords(
        prompts, torch.device("cpu"), dtype
    )
    if short_logits:
        # The token before the first label is the first whose logits count. Both are cut there, so they stay in step.
        first = max(int((inputs["labels"] != IGNORED).any(0).nonzero()[0]) - 1, 0)
        inputs |= {"labels": inputs["labels"][:, first:], "logits_to_keep": inputs["labels"].shape[1] - first}
    outputs = {channel: EncoderOutput(each) for channel, each in inputs.get("mm_encoder_outputs", {}).items()}
    return inputs | {"mm_encoder_outputs": outputs} if outputs else inputs
