"""Digests of media and of weights, for telling what has been encoded before, and by what."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mmproj.media.image import read_image
from mmproj.media.pixels import rgb
from mmproj.media.source import is_file, opened

_HELD = 64 << 20


def weights_fingerprint(architecture: str, weights: Mapping[str, Tensor]) -> str:
    """Of the front end's tensors alone, so a fine-tuned LM keeps it while its tower stays frozen."""
    digest = hashlib.sha256(architecture.encode())
    for name in sorted(weights):
        digest.update(name.encode())
        _add(digest, weights[name])
    return digest.hexdigest()[:32]


def digested(source: Any) -> tuple[str, Any]:
    """A digest of the content, and a source to decode that is sure to be that same content.

    A large file is read twice instead of being held.
    """
    if not is_file(source):
        _add(digest := hashlib.sha256(b"in memory"), source)
        return digest.hexdigest(), source
    with opened(source) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if size > _HELD and (file is source or (isinstance(source, str | os.PathLike) and os.path.isfile(source))):  # noqa: PTH113
            return hashlib.file_digest(file, "sha256").hexdigest(), source  # type: ignore[call-overload]
        content = file.read()
    return hashlib.sha256(content).hexdigest(), content


def _add(digest: Any, value: Any) -> None:
    """Each value goes in after its kind and shape, so that equal bytes in another form differ."""
    if isinstance(value, Image.Image):
        value = rgb(read_image(value))
    if isinstance(value, Tensor):
        digest.update(f"{value.dtype}{list(value.shape)}".encode())
        digest.update(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digest.update(f"{value.dtype.str}{value.shape}".encode())
        digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
    elif isinstance(value, Mapping):
        _add(digest, (value.get("array"), value.get("sampling_rate")))
    elif isinstance(value, list | tuple | np.ndarray):
        digest.update(f"{type(value).__name__} of {len(value)}".encode())
        for part in value:
            _add(digest, part)
    else:
        digest.update(f"<{digested(value)[0] if is_file(value) else repr(value)}>".encode())
