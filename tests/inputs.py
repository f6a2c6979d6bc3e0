"""A graph's own inputs, as a front end would make them."""

import torch

from tests.samples import numbered_frames, photo, voice


def sources(modality, scale=1):
    """Two items of different sizes."""
    return {
        "image": [photo(70 * scale, 200), photo(130, 40 * scale)],
        "video": [(numbered_frames(2 + scale, 64, 96), 2), (numbered_frames(2, 100, 60 * scale), 1)],
        "audio": [(voice(9000 * scale), 16_000), (voice(20_000 + scale, seed=1), 16_000)],
    }[modality]


def graph_inputs(front, modality, scale=1):
    items = [front.pipeline(modality).decode(source).cut for source in sources(modality, scale)]
    return torch.cat([piece for item in items for piece in item.read()]), [
        size for item in items for size in item.sizes
    ]
