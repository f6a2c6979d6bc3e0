"""From messages and embeddings to what an LM engine takes."""

from mmproj.prompt.collator import Collator
from mmproj.prompt.engines.towerless import drop_tower, restore_tower
from mmproj.prompt.prompt import Batch, Prompt
from mmproj.prompt.prompter import Prompter

__all__ = ["Batch", "Collator", "Prompt", "Prompter", "drop_tower", "restore_tower"]
