"""A transformers model's own tower, which prompts never run: knowing it for the front end's, or not."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from mmproj.errors import PromptError

_SAMPLED = 512
_ADAPTED = re.compile(r"\.(base_layer|original_module|parametrizations)(?=\.)")
"""Where PEFT and torch keep a weight that they have wrapped in something that changes it."""
_WRAPPED = re.compile(r"^model\.|\.(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|original$)(?=\.|$)")


def _sample(tensor: Tensor) -> Tensor:
    """Values from all over a tensor. Training changes nearly all of them, so a few tell whether it took place."""
    return tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLED | 1][:_SAMPLED]


class TowerSample:
    """Enough of a front end's weights to recognise them in a model, whichever float dtype that was loaded in."""

    def __init__(self, weights: Mapping[str, Tensor], spellings: Mapping[str, Sequence[str]]) -> None:
        samples = [_sample(tensor).float() for tensor in weights.values()]
        self._values, self._counts = (
            torch.cat([torch.empty(0, device="cpu"), *samples]).numpy(),
            list(map(len, samples)),
        )
        self._numbers = {_WRAPPED.sub("", each): at for at, name in enumerate(weights) for each in spellings[name]}

    def to_json(self) -> dict[str, Any]:
        """For `from_json`, in another process."""
        samples = torch.from_numpy(self._values).split(self._counts) if self._counts else ()
        return {"samples": [each.tolist() for each in samples], "numbers": self._numbers}

    @staticmethod
    def from_json(described: Mapping[str, Any]) -> "TowerSample":
        """A sample of a sample is the same sample."""
        weights = {str(at): torch.tensor(values, device="cpu") for at, values in enumerate(described["samples"])}
        sample = TowerSample(weights, dict.fromkeys(weights, ()))
        sample._numbers = dict(described["numbers"])
        return sample

    def check(self, model: nn.Module) -> int:
        """Refuse a model whose own tower would give other embeddings. Returns how many tensors could be compared."""
        ours, pairs = torch.from_numpy(self._values).split(self._counts), {}
        for name, tensor in _tensors(model).items():
            if (number := self._numbers.get(_WRAPPED.sub("", _ADAPTED.sub("", name)))) is None:
                continue
            if _ADAPTED.search(name):
                raise PromptError(
                    f"this model has an adapter on its tower or projector ({name}), which embeddings would bypass. "
                    "Keep it to the LM, as with exclude_modules or a pattern in target_modules; "
                    "or merge it, save the model, and load the front end from that"
                )
            if _has_plain_values(tensor) and len(theirs := _sample(tensor)) == len(ours[number]):
                pairs[name] = ours[number], theirs
        if pairs and not _is_rounded(*(_joined(side) for side in zip(*pairs.values(), strict=True))):
            name = next(name for name, pair in pairs.items() if not _is_rounded(*(_joined([each]) for each in pair)))
            raise PromptError(
                f"this model's tower has other weights than those that made the embeddings ({name} differs); "
                "load the front end from this model's own checkpoint, and encode the media with that"
            )
        return len(pairs)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    found: dict[str, Tensor] = dict(chain(model.named_parameters(), model.named_buffers()))
    for path, module in model.named_modules():
        if isinstance(module, Dropped):
            found |= {f"{path}.{name}": sample for name, sample in module.samples.items()}
    return found


def _has_plain_values(tensor: Tensor) -> bool:
    """Not if it is quantised, sharded or offloaded."""
    is_float = tensor.is_floating_point() and tensor.itemsize > 1
    is_share = hasattr(tensor, "_fsdp_flattened")  # the first FSDP leaves a plain parameter, with one rank's values
    return is_float and type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta and not is_share


def _joined(samples: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.to(samples[0].device) for each in samples]).float().cpu()


def _is_rounded(ours: Tensor, theirs: Tensor) -> bool:
    """Whether each pair of values is equal, or one is the other in 16 bits."""
    alike = ours == theirs
    for dtype in (torch.bfloat16, torch.float16):
        alike |= (ours.to(dtype).float() == theirs) | (theirs.to(dtype).float() == ours)
    return bool(alike.all())


class Dropped(nn.Module):
    """Stands in a tower's place. It keeps a sample, so that prompts can still tell whose it was."""

    def __init__(self, tower: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.samples = {
            name: _sample(tensor).cpu().clone() if _has_plain_values(tensor) else torch.empty(0)
            for name, tensor in _tensors(tower).items()
        }
        self.anchor = nn.Buffer(torch.empty(0, device=device), persistent=False)

    def was(self, tower: nn.Module) -> bool:
        """Whether this is the tower that was dropped."""
        theirs = Dropped(tower, self.device).samples
        pairs = ((ours, theirs.get(name)) for name, ours in self.samples.items() if len(ours))
        return all(b is not None and a.shape == b.shape and _is_rounded(a.float(), b.float()) for a, b in pairs)

    @property
    def device(self) -> torch.device:
        """Some models ask their tower for it on every call."""
        return self.anchor.device

    def forward(self, *args: Any, **named: Any) -> NoReturn:
        raise PromptError("this model's tower was dropped; give it embeddings, through for_transformers()")


def input_device(model: Any) -> torch.device:
    """Where a model's ids go. A token table that `device_map` offloads has no device of its own."""
    parameters = chain(model.get_input_embeddings().parameters(), model.parameters())
    return next((each.device for each in parameters if not each.is_meta), torch.device("cpu"))
