"""Finding a module's weights in a mapping, and checking every one before anything runs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from mmproj.errors import CheckpointError
from mmproj.hir import Module

_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_QUANTISED = ("qweight", "scales", "weight_packed", "weight_scale", "weight_scale_inv", "weight.absmax", "SCB")


@runtime_checkable
class Remote(Protocol):
    """A mapping that does better to learn of all the tensors that will be read than of one at a time."""

    def fetch(self, names: Iterable[str]) -> None: ...


def checked(modules: Sequence[Module], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The modules' weights under their published names."""
    shapes = {name: shape for module in modules for name, shape in module.weights.items()}
    spellings = {name: module.names_for(name) for module in modules for name in module.weights}
    quantised = [name for name, names in spellings.items() if any(_is_quantised(each, weights) for each in names)]
    _refuse(quantised, "quantised", "use a checkpoint that keeps the front end in full precision")
    stored = {name: next(filter(weights.__contains__, names), "") for name, names in spellings.items()}
    missing = [name for name in shapes if not stored[name]]
    _refuse(missing, "missing", "the weights must be those of the whole multimodal model that the config describes")

    if isinstance(weights, Remote):
        weights.fetch(stored.values())
    tensors = {name: torch.as_tensor(weights[stored[name]]).detach() for name in shapes}
    unusable = [f"{name} is {t.dtype}" for name, t in tensors.items() if t.dtype not in _FLOATS]
    _refuse(unusable, "quantised", "use a checkpoint that keeps the front end in full precision")
    _refuse([name for name, t in tensors.items() if t.is_meta], "without data", "load the model's weights first")
    misshapen = [
        f"{name} is {list(t.shape)}, not {list(shapes[name])}" for name, t in tensors.items() if t.shape != shapes[name]
    ]
    _refuse(misshapen, "of the wrong shape", "the config and the weights must come from the same model")
    return tensors


def stored_dtype(tensors: Mapping[str, Tensor]) -> torch.dtype:
    """That of the largest tensor, since small ones are often kept in float32."""
    return max(tensors.values(), key=Tensor.numel).dtype if tensors else torch.float32


def _is_quantised(name: str, weights: Mapping[str, Tensor]) -> bool:
    layer, _, kind = name.rpartition(".")
    return kind == "weight" and any(f"{layer}.{companion}" in weights for companion in _QUANTISED)


def _refuse(faults: list[str], kind: str, way_out: str) -> None:
    if faults:
        count = "1 tensor is" if len(faults) == 1 else f"{len(faults)} tensors are"
        raise CheckpointError(f"{count} {kind} ({'; '.join(faults[:3])}{'; ...' * (len(faults) > 3)}): {way_out}")
