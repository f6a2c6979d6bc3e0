"""Writing a small checkpoint through transformers."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch

from tests import vocabulary


@dataclass
class Tiny:
    model: str
    config: dict[str, Any]
    processor: str | None = None
    parts: dict[str, tuple[str, dict[str, Any]]] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)

    @property
    def modalities(self):
        names = {"image_processor": "image", "video_processor": "video", "feature_extractor": "audio"}
        names["audio_processor"] = "audio"
        return [
            names[part]
            for part in self.parts
            if names[part] != "audio" or self.config.get("audio_config", {}) is not None
        ]

    def write(self, folder, **saving):
        import transformers as tf  # the table below is also read where it is not installed

        tf.logging.disable_progress_bar()
        kind = getattr(tf, self.model)
        randomised(kind(kind.config_class(**json.loads(json.dumps(self.config))))).save_pretrained(folder, **saving)
        parts = {name: getattr(tf, part)(**settings) for name, (part, settings) in self.parts.items()}
        if self.processor is None:
            parts["feature_extractor"].save_pretrained(folder)
            if "Voxtral" in self.model:
                (folder / "tekken.json").write_text(json.dumps(vocabulary.tekken()))
        else:
            tokenizer, template = vocabulary.for_processor(self.processor)
            processor = getattr(tf, self.processor)(**parts, tokenizer=tokenizer, chat_template=template, **self.extras)
            processor.save_pretrained(folder)
        return folder


def randomised(model):
    """Defaults hide faults: norms start at one, biases and some projectors at zero, and clip bounds at infinity."""
    random = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=random)
        if name.endswith(("_min", "_max")):
            tensor.copy_((1.5 + noise.abs()) * (1 if name.endswith("_max") else -1))
        elif tensor.ndim < 2:
            tensor.copy_(0.25 * noise + (not name.endswith("bias")))
        else:
            tensor.copy_(noise * (0.5 if "pos" in name and "post" not in name else tensor[0].numel() ** -0.5))
    return model
