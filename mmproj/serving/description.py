"""What a service tells its clients of its model, so that they can count tokens and write prompts themselves."""

import hashlib
import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NoReturn, cast

from mmproj import builders
from mmproj.checkpoint.checkpoint import Checkpoint, Files
from mmproj.encoding.frontend import FrontEnd
from mmproj.errors import CheckpointError
from mmproj.plumbing.files import parse_json
from mmproj.spec.config import CONFIG_FILES, PROMPT_FILES

PROTOCOL = 1


def edition_of(front: FrontEnd) -> str:
    """Requests carry it, so that a service that was restarted with another model or other settings refuses them."""
    return hashlib.sha256(json.dumps([front.fingerprint, front.settings], sort_keys=True).encode()).hexdigest()[:32]


def describe(front: FrontEnd) -> dict[str, Any]:
    checkpoint, options = front.checkpoint, {}
    for name, (modality, key) in builders.options_of(front.config).items():
        if key in (settings := getattr(front.config, modality)).options:
            options[name] = settings.values[key]
    return {
        "protocol": PROTOCOL,
        "edition": edition_of(front),
        "fingerprint": front.fingerprint,
        "settings": front.settings,
        "options": options,
        "files": {
            file: checkpoint.read_text(file) for file in (*CONFIG_FILES, *PROMPT_FILES) if file in checkpoint.files
        },
        "tower": front.tower.to_json(),
    }


class _Texts(dict[str, str]):
    """A description's files, by name."""

    name: str
    revision = None


class Described(Checkpoint):
    """A checkpoint's configs and tokenizer, without its tensors."""

    def __init__(self, url: str, texts: Mapping[str, str]) -> None:
        self._texts = _Texts(texts)
        self._texts.name = url
        super().__init__(cast(Files, self._texts))  # the rest of Files is for tensors

    def read_text(self, file: str) -> str:
        return self._texts[file]

    def read_json(self, file: str) -> dict[str, Any]:
        return parse_json(self._texts[file].encode())

    @cached_property
    def _index(self) -> NoReturn:
        raise CheckpointError(f"{self.files.name} sends no weights; make this prompt with mmproj.load_prompter")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Described, (self.files.name, dict(self._texts))
