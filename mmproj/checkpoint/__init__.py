"""Configs and tensors, from a folder or by byte range from the Hub."""

from mmproj.checkpoint.checkpoint import Checkpoint
from mmproj.checkpoint.opening import open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
