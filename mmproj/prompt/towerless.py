"""Freeing a transformers model's own tower, which prompts never run."""

from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

from mmproj.errors import PromptError

Model = TypeVar("Model", bound=nn.Module)


class _Dropped(nn.Module):
    """Some models ask their tower for its device on every call."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.anchor = nn.Buffer(torch.empty(0, device=device), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    def forward(self, *args: Any, **named: Any) -> NoReturn:
        raise PromptError("this model's tower was dropped; give it embeddings, through for_transformers()")


def drop_tower(model: Model) -> Model:
    """Remove the towers and projectors from a transformers model, in place. What it saves then lacks them too."""
    base: Any = model.base_model
    children = dict(base.named_children())
    if not (towers := children.keys() - {"language_model", "text_model"}) < children.keys():
        raise PromptError(
            f"{type(model).__name__} is no multimodal transformers model; drop the tower before wrapping it"
        )
    for name in towers:
        setattr(base, name, _Dropped(base.get_input_embeddings().weight.device))
    return model
