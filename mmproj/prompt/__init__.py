"""From messages and embeddings to what an LM engine takes."""

from mmproj.prompt.batch import Batch, Collator
from mmproj.prompt.prompt import Prompt
from mmproj.prompt.prompter import Prompter
from mmproj.prompt.towerless import drop_tower

__all__ = ["Batch", "Collator", "Prompt", "Prompter", "drop_tower"]
