"""Configs and tensors, from a folder or by byte range from the Hub."""

from mmproj.checkpoint.checkpoint import Checkpoint
from mmproj.checkpoint.opening import checkpoint_at

__all__ = ["Checkpoint", "checkpoint_at"]
