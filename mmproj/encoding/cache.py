"""Encode once, ask many times."""

import threading
from collections import OrderedDict
from collections.abc import Hashable

from torch import Tensor

from mmproj.spec.embedding import Embedding


class Cache:
    """Recent embeddings, on the device that made them. Front ends and threads may share one.

    Args:
        max_bytes: Past this, the least recently used go.

    Attributes:
        nbytes, hits, misses: What it holds, and how often it had what was asked for, and had not.

    Example:
        front = mmproj.load(name, cache=mmproj.Cache(2**30))
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.nbytes = self.hits = self.misses = 0
        self._held: OrderedDict[Hashable, Embedding] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Embedding | None:
        """A copy, so that changing it in place harms no later caller."""
        with self._lock:
            if (embedding := self._held.get(key)) is None:
                self.misses += 1
                return None
            self.hits += 1
            self._held.move_to_end(key)
        return embedding.map(Tensor.clone)

    def put(self, key: Hashable, embedding: Embedding) -> None:
        """Keep a copy, unless it alone is past the limit."""
        with self._lock:
            if key in self._held or embedding.nbytes > self.max_bytes:
                return
            self._held[key] = embedding.map(Tensor.clone)
            self.nbytes += embedding.nbytes
            while self.nbytes > self.max_bytes:
                self.nbytes -= self._held.popitem(last=False)[1].nbytes

    def __reduce__(self) -> tuple[type, tuple[int]]:
        """Another process starts with an empty one."""
        return Cache, (self.max_bytes,)
