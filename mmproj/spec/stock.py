"""How transformers itself computes a family's embeddings, which `mmproj check` holds ours against."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmproj.spec.config import Config, Modality


@dataclass(frozen=True)
class Stock:
    """transformers' base model and its processor for one modality. A family overrides the steps in which it differs."""

    model: Any
    processor: Any
    modality: Modality
    config: Config

    def encode(self, media: Any, **settings: Any) -> list[Tensor]:
        """One item's embedding, then any further levels. `settings` go to the processor."""
        return self.levels(self.inputs([media], **settings))

    def inputs(self, items: Sequence[Any], **settings: Any) -> Mapping[str, Any]:
        """The processor's outputs for a batch of decoded items."""
        rate = {"sampling_rate": self.processor.sampling_rate} if self.modality == "audio" else {}
        return dict(self.processor(items, return_tensors="pt", **rate, **settings))

    def output(self, inputs: Mapping[str, Any]) -> Any:
        """What the model's tower and projector return for those of the inputs that they take."""
        method = getattr(self.model, f"get_{self.modality}_features", None) or self.model.get_image_features
        taken = inputs.keys() & inspect.signature(method).parameters.keys()
        return method(**{name: self.placed(inputs[name]) for name in taken}, return_dict=True)

    def levels(self, inputs: Mapping[str, Any]) -> list[Tensor]:
        """A batch's rows, the items end to end, for each level."""
        output = self.output(inputs)
        return list(map(joined, [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]))

    def placed(self, value: Tensor) -> Tensor:
        """On the model's device, and if it holds floats, in the model's dtype."""
        return value.to(self.model.device, self.model.dtype if value.is_floating_point() else None)


def joined(rows: Tensor | Sequence[Tensor]) -> Tensor:
    """[tokens, width], from a batch of rows or a list of them."""
    return (rows if isinstance(rows, Tensor) else torch.cat(list(rows))).flatten(0, -2)
