"""From the rows of a data set to a batch for fine-tuning."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mmproj.errors import MmprojError, PromptError
from mmproj.plumbing.files import parse_json
from mmproj.prompt.engines.transformers import Side
from mmproj.prompt.messages import BESIDE
from mmproj.prompt.parts import is_given, is_media
from mmproj.prompt.prompt import Batch, Prompt

_VARIABLES = ("tools", "documents")
_NAMES_MEDIA = re.compile(r"(image|img|photo|picture|audio|speech|video)s?_?(path|url|file|filename)?s?", re.IGNORECASE)


@dataclass(frozen=True)
class Collator:
    """From conversations, or rows that have "messages", to a Batch with labels. `Prompter.collator` makes one.

    It can go to DataLoader workers. A row's `image`, `images`, `audio`, `audios`, `video`, `videos`, `tools` and
    `documents` go to `prepare`.

    Raises:
        PromptError: With the row's number, if it makes no prompt, has no label, or would train without its media.
    """

    prompter: Any
    padding_side: Side = "right"
    options: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, examples: Sequence[Any]) -> Batch:
        prompts = []
        for number, example in enumerate(examples):
            try:
                prompts.append(self._prompt(example if isinstance(example, Mapping) else {"messages": example}))
            except MmprojError as error:
                raise type(error)(f"row {number}: {error}") from error.__cause__
        return Batch(prompts, self.padding_side, labels=True)

    def _prompt(self, row: Mapping[str, Any]) -> Prompt:
        if "messages" not in row:
            raise PromptError(f'it has no "messages", only {", ".join(map(repr, row))}')
        if is_given(row.get("chat_template_kwargs")):
            raise PromptError("its chat_template_kwargs would be ignored; give those variables to collator()")
        columns = {key: row[key] for key in (*BESIDE, *_VARIABLES) if is_given(row.get(key))}
        if isinstance(columns.get("tools"), str):  # Arrow cannot hold schemas of differing shapes
            try:
                columns["tools"] = parse_json(columns["tools"])
            except ValueError as error:
                raise PromptError(f"its tools are not JSON: {error}") from error
        prompt = self.prompter.prepare(row["messages"], **{"add_generation_prompt": False, **self.options, **columns})
        others = (key for key, value in row.items() if key not in columns and _holds_media(str(key), value))
        if not prompt.items and (stray := next(others, None)):
            raise PromptError(
                f"its {stray!r} would be left out; put media in the messages, or name the column 'images'"
            )
        return prompt


def _holds_media(key: str, value: Any) -> bool:
    values = value if isinstance(value, list) else [value]
    return any(is_media(each) or (isinstance(each, str) and each and _NAMES_MEDIA.fullmatch(key)) for each in values)
