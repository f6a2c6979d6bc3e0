"""The store's format: reading it, committing to it, and keeping it. docs/store.md describes it."""

from mmproj.store.merging import merge
from mmproj.store.opening import Stores, open_store
from mmproj.store.reader import Store

__all__ = ["Store", "Stores", "merge", "open_store"]
