"""The manual's examples. Blocks marked `python` run, and those marked `py` are fragments."""

import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[1]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_examples(blocks, folder, monkeypatch):
    """In order, as from a clone. It gives the names that they leave."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    monkeypatch.chdir(folder)
    exec("\n".join(blocks), names := {})
    return names
