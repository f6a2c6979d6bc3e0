"""Finding a module's weights in a mapping, and checking every one before anything runs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from mmproj.errors import CheckpointError
from mmproj.hir import Module

_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_QUANTISED = ("qweight", "scales", "weight_packed", "weight_scale", "weight_scale_inv", "weight.absmax", "SCB")
_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
"""What torch.compile, checkpointing and FSDP leave in the names of the modules that they wrap."""


@runtime_checkable
class Stored(Protocol):
    """A mapping that stands for files."""

    def fetch(self, names: Iterable[str]) -> None:
        """It does better to learn of all the tensors that will be read than of one at a time."""

    def caveat(self) -> str | None:
        """What would explain tensors that do not fit."""


def as_tensor(values: object) -> Tensor:
    """Without gradients, and where it is. torch's own would move it to the caller's default device."""
    return values.detach() if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")


def checked(modules: Sequence[Module], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The modules' weights under their published names."""

    def refuse(faults: list[str], kind: str, way_out: str) -> None:
        if faults:
            count = "1 tensor is" if len(faults) == 1 else f"{len(faults)} tensors are"
            way_out = (weights.caveat() if isinstance(weights, Stored) else None) or way_out
            raise CheckpointError(f"{count} {kind} ({'; '.join(faults[:3])}{'; ...' * (len(faults) > 3)}): {way_out}")

    shapes = {name: shape for module in modules for name, shape in module.weights.items()}
    spellings = _found_anywhere({name: hir.names_for(name) for hir in modules for name in hir.weights}, weights)
    quantised = [name for name, names in spellings.items() if any(_is_quantised(each, weights) for each in names)]
    refuse(quantised, "quantised", "use a checkpoint that keeps the front end in full precision")
    stored = {name: next(filter(weights.__contains__, names), "") for name, names in spellings.items()}
    missing = [name for name in shapes if not stored[name]]
    refuse(missing, "missing", "the weights must be those of the whole multimodal model that the config describes")

    if isinstance(weights, Stored):
        weights.fetch(stored.values())
    tensors = {name: as_tensor(weights[stored[name]]) for name in shapes}
    unusable = [f"{name} is {t.dtype}" for name, t in tensors.items() if t.dtype not in _FLOATS]
    refuse(unusable, "quantised", "use a checkpoint that keeps the front end in full precision")
    refuse([name for name, t in tensors.items() if t.is_meta], "without data", "load the model's weights first")
    misshapen = [
        f"{name} is {list(t.shape)}, not {list(shapes[name])}" for name, t in tensors.items() if t.shape != shapes[name]
    ]
    refuse(misshapen, "of the wrong shape", "the config and the weights must come from the same model")
    return tensors


def _found_anywhere(spellings: dict[str, list[str]], weights: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Trainers save a part, such as the tower, under prefixes of their own. It is found if it lies under just one."""
    parts = defaultdict(list)
    for name in spellings:
        parts[name.removeprefix("model.").partition(".")[0]].append(name)
    for part, names in parts.items():
        if all(any(spelling in weights for spelling in spellings[name]) for name in names):
            continue
        places = defaultdict[str, dict[str, str]](dict)
        for key in weights:
            prefix, found, rest = f".{_WRAPPERS.sub('', key)}".partition(f".{part}.")
            if found:
                places[prefix][f"{part}.{rest}"] = key
        tails = {name: [each.removeprefix("model.") for each in spellings[name]] for name in names}
        candidates = [prefix for prefix, keys in places.items() if any(keys.keys() & each for each in tails.values())]
        if len(candidates) > 1:
            prefixes = " and ".join(repr(prefix[1:]) for prefix in candidates[:3])
            raise CheckpointError(f"the checkpoint has a {part} under each of {prefixes}; save it with only one")
        for keys in map(places.__getitem__, candidates):
            for name in names:
                spellings[name] += [keys[tail] for tail in tails[name] if tail in keys]
    return spellings


def stored_dtype(tensors: Mapping[str, Tensor]) -> torch.dtype:
    """That of the largest tensor, since small ones are often kept in float32."""
    return max(tensors.values(), key=Tensor.numel).dtype if tensors else torch.float32


def _is_quantised(name: str, weights: Mapping[str, Tensor]) -> bool:
    layer, _, kind = name.rpartition(".")
    return kind == "weight" and any(f"{layer}.{companion}" in weights for companion in _QUANTISED)
