"""Where the small tensors that describe a prompt are made."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def on_the_host() -> Iterator[None]:
    """Whichever default device the caller has set. An engine, or a DataLoader's worker, may not be able to reach it."""
    with torch.device("cpu"):
        yield
