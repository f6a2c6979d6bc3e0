"""Bulk jobs, and the stores that they write. docs/store.md has the format."""

from mmproj.store.reader import Store, open_store

__all__ = ["Store", "open_store"]
