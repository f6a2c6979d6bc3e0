"""A base model with one of PEFT's adapters. Each tensor is merged as it is read, so the LM's never are."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmproj.checkpoint.checkpoint import Checkpoint, Files, json_of
from mmproj.errors import CheckpointError

ADAPTER_CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"

_WRAPPERS = {"base_model", "model", "vision_model", "language_model", "base_layer", "_orig_mod"}
"""Parts of a name that PEFT adds, or that transformers adds or drops between a file and memory."""
_OF_THE_LM = re.compile(r"\b(language_model|text_model|lm_head|prompt_embeddings)\b")
_LORA = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B|magnitude_vector)(\.weight)?")
_UNMERGEABLE = ("use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config")
_KEEPS_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")
"""Other ways to start an adapter, such as PiSSA, also change the base model's weights."""


class _Change(NamedTuple):
    """What an adapter holds for one tensor."""

    module: str
    parts: dict[str, str]
    """From the kind of each part to its name in the adapter's file."""


class _Overlay:
    """A base model's files, with the processor, tokenizer and template that a trainer saved beside its adapter."""

    def __init__(self, adapter: Files, base: Files) -> None:
        self.name, self.revision, self._adapter, self._base = adapter.name, adapter.revision, adapter, base
        self.tensor_names, self.saved_by, self.rows, self.open = base.tensor_names, base.saved_by, base.rows, base.open

    def __contains__(self, file: str) -> bool:
        # The newer form of these settings goes before the older, and so would hide the adapter's.
        is_hidden = (file, True) in (
            ("processor_config.json", "preprocessor_config.json" in self._adapter),
            ("chat_template.jinja", "chat_template.json" in self._adapter),
        )
        return file in self._adapter or (file in self._base and not is_hidden)

    def path(self, file: str) -> Path:
        return (self._adapter if file in self._adapter else self._base).path(file)


class Adapted(Checkpoint):
    """Merged tensors are float32, since 16 bits would round a small change away."""

    def __init__(self, adapter: Files, base: Files, synonyms: Sequence[Sequence[str]] = ()) -> None:
        super().__init__(_Overlay(adapter, base))
        self._adapter, self._base, self._settings = adapter, base, json_of(adapter, ADAPTER_CONFIG)
        self.synonyms = synonyms
        """Groups of names that each mean one tensor."""

    @cached_property
    def adapted(self) -> dict[str, _Change]:  # type: ignore[override]
        if _TENSORS not in self._adapter:
            raise CheckpointError(f"{self._adapter.name} has no {_TENSORS}. Pickled weights are never read")
        names, found = {_bare(name): name for name in self}, defaultdict[str, dict[str, str]](dict)
        for group in self.synonyms:
            names |= {_bare(other): name for name in group if name in self for other in group}
        modules: dict[str, str] = {}
        for key in self._adapter.tensor_names(_TENSORS):
            module, kind, target = _place_of(key, names)
            if target is not None:
                found[target][kind], modules[target] = key, module if kind != "whole" else modules.get(target, module)
            elif not _OF_THE_LM.search(key):
                raise self._refusal(f"its {key} belongs to no tensor of {self._base.name}")
        return {name: _Change(modules[name].removeprefix("base_model.model."), parts) for name, parts in found.items()}

    def __getitem__(self, name: str) -> Tensor:
        tensor = super().__getitem__(name)
        if (change := self.adapted.get(name)) is None or not tensor.is_floating_point():
            return tensor
        opened = self._adapter.open({_TENSORS: change.parts.values()})
        parts = {kind: opened[key].get_tensor(key).float() for kind, key in change.parts.items()}
        try:
            return self._merged(parts.pop("whole", tensor.float()), parts, change)
        except (KeyError, RuntimeError) as error:
            raise self._refusal(f"what it holds for {name} is not plain LoRA of that shape") from error

    def _merged(self, weight: Tensor, parts: dict[str, Tensor], change: _Change) -> Tensor:
        if not parts:
            return weight
        settings = self._settings
        unusual = [key for key in _UNMERGEABLE if settings.get(key)]
        unusual += ["init_lora_weights"] * (settings.get("init_lora_weights") not in _KEEPS_THE_BASE)
        for key in ["peft_type"] * (settings.get("peft_type") != "LORA") + unusual:
            raise self._refusal(f"its {key} is {settings.get(key)!r}, and it changes {change.module}")
        rank, alpha = (_for_module(settings, change.module, *keys) for keys in (("rank", "r"), ("alpha", "lora_alpha")))
        scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
        if "B.bias" in parts:
            return weight + scale * parts["B.bias"]
        if parts.keys() == {"embedding_A", "embedding_B"}:
            return weight + scale * (parts["embedding_B"] @ parts["embedding_A"]).T
        weight = weight + scale * (parts["B.weight"].flatten(1) @ parts["A.weight"].flatten(1)).reshape(weight.shape)
        if (magnitude := parts.get("magnitude_vector")) is None:
            return weight
        rows = weight.flatten(1)  # DoRA learns each output channel's length apart from its direction
        return (rows * (magnitude.flatten() / rows.norm(dim=1))[:, None]).reshape(weight.shape)

    def _refusal(self, cause: str) -> CheckpointError:
        way_out = "merge it with PEFT's merge_and_unload(), and load what that saves"
        return CheckpointError(f"the adapter {self._adapter.name} cannot be applied: {cause}; {way_out}")

    def rows(self, name: str, numbers: Sequence[int]) -> Tensor:
        """Some rows of a matrix. One that the adapter changes is read whole."""
        rows = super().rows(name, numbers)
        return self[name][torch.tensor(numbers)].to(rows.dtype) if name in self.adapted else rows

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Adapted, (self._adapter, self._base, self.synonyms)


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _place_of(key: str, names: dict[str, str]) -> tuple[str, str, str | None]:
    """For a tensor of an adapter: its module, its kind, and the base model's tensor that it changes."""
    if found := _LORA.fullmatch(key):
        return found[1], found[2], names.get(_bare(found[1]) + (".bias" if found[2] == "B.bias" else ".weight"))
    if _bare(key) in names:  # trained in full, as by modules_to_save
        return key, "whole", names[_bare(key)]
    module = key
    while module and f"{_bare(module)}.weight" not in names:
        module = module.rpartition(".")[0]
    return module, key, names.get(f"{_bare(module)}.weight")


def _for_module(settings: dict[str, Any], module: str, pattern: str, default: str) -> float:
    """A setting that some modules may have of their own. Its keys are expressions for the end of a module's name."""
    own = (
        value
        for key, value in (settings.get(f"{pattern}_pattern") or {}).items()
        if re.fullmatch(rf"(.*\.)?({key})", module)
    )
    return next(own, settings.get(default, 8))
