"""From messages and embeddings to what an LM engine takes."""

from mmproj.prompt.batch import Batch
from mmproj.prompt.collator import Collator
from mmproj.prompt.prompt import Prompt
from mmproj.prompt.prompter import Prompter
from mmproj.prompt.towerless import drop_tower, restore_tower

__all__ = ["Batch", "Collator", "Prompt", "Prompter", "drop_tower", "restore_tower"]
