"""A worker extension, for those of vLLM's models that break when their tower is left out."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class WithoutTower:
    """vLLM mixes this into its worker's class."""

    def init_worker_extension(self: Any) -> None:
        """vLLM calls this before it loads the model. The levels must be back before it traces or captures that."""
        load = self.load_model

        def load_mended(*args: Any, **named: Any) -> None:
            with _RealNumbers():
                load(*args, **named)
            if getattr(model := self.get_model(), "use_deepstack", None) is False:
                _restore_levels(model, self.vllm_config)

        self.load_model = load_mended


class _RealNumbers(TorchFunctionMode):
    """A tower that is left out is built without data. Some work out a size in a tensor, and then ask for its value."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = dict(kwargs or {})
        if func is torch.tensor and args and isinstance(args[0], int) and str(named.get("device")) == "meta":
            named["device"] = "cpu"
        return func(*args, **named)


def _restore_levels(model: Any, settings: Any) -> None:
    """Some turn their deepstack off with their tower, and then crash on its rows."""
    levels = len(getattr(model.config.vision_config, "deepstack_visual_indexes", None) or ())
    shape = settings.scheduler_config.max_num_batched_tokens, model.visual_dim
    like = {"dtype": settings.model_config.dtype, "device": settings.device_config.device}
    model.use_deepstack, model.deepstack_num_level, model.multiscale_dim = levels > 0, levels, levels * model.visual_dim
    model.deepstack_input_embeds = [torch.zeros(shape, **like) for _ in range(levels)]
    model.deepstack_input_embeds_num_tokens = 0
