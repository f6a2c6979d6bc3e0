"""The store's format: reading it, and committing to it. docs/store.md describes it."""

from mmproj.store.reader import Store, open_store

__all__ = ["Store", "open_store"]
