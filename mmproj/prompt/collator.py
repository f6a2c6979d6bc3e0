"""From the rows of a data set to a batch for fine-tuning."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mmproj.errors import MmprojError, PromptError
from mmproj.plumbing.files import parse_json
from mmproj.prompt.engines.training import Keywords
from mmproj.prompt.engines.transformers import Side
from mmproj.prompt.messages import BESIDE, Unfilled, modality_named
from mmproj.prompt.parts import is_given, is_media, is_missing
from mmproj.prompt.prompt import Batch, Prompt
from mmproj.prompt.values import repacked
from mmproj.spec.embedding import Embedding

TOOL_KEYS = ("tools", "tool_calls", "tool_responses")
"""In a row or a message, these may be JSON text, since Arrow cannot hold values of differing shapes."""
_VARIABLES = ("tools", "documents")
_KEEP_COLUMNS = "If a trainer has dropped its columns, set remove_unused_columns=False"


@dataclass(frozen=True)
class Collator:
    """From rows to a Batch with labels, or to a model's keywords. `Prompter.collator` makes one.

    A row is a conversation, or has "messages", or has a "prompt" and a "completion", of which by default only that is
    learnt. Its `image`, `images`, `audio`, `audios`, `video`, `videos`, `tools` and `documents` go to `prepare`, and so
    do the template's variables in its `chat_template_kwargs`. It can go to DataLoader workers.

    Raises:
        PromptError: With the row's number, if it makes no prompt, has no label, or would train without its media.
    """

    prompter: Any
    padding_side: Side = "right"
    options: Mapping[str, Any] = field(default_factory=dict)
    look_up: Callable[[Any], Embedding] | None = None
    keywords: Keywords | None = None

    def __call__(self, examples: Sequence[Any]) -> Any:
        prompts = []
        for number, example in enumerate(examples):
            row = example if isinstance(example, Mapping) else {"messages": example}
            try:
                prompts.append(self.prompt_of(row))
            except MmprojError as error:
                raise type(error)(f"row {row.get('row_number', number)}: {error}") from error.__cause__
        batch = Batch(prompts, self.padding_side, labels=True)
        return batch if self.keywords is None else self.keywords(prompts, self.padding_side)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"prompter": self.prompter._for_workers()}

    def __copy__(self, memo: object = None) -> "Collator":
        """It never changes, so it is its own copy."""
        return self

    __deepcopy__ = __copy__

    def prompt_of(self, row: Mapping[str, Any]) -> Prompt:
        """The prompt for one row."""
        row = repacked(row)
        messages = list(map(_with_tools_parsed, self._messages(row)))
        check_answers(messages)
        columns = _with_tools_parsed({key: row[key] for key in (*BESIDE, *_VARIABLES) if is_given(row.get(key))})
        if self.look_up is not None:
            columns |= {key: self._stored(columns[key]) for key in columns.keys() & BESIDE.keys()}
        columns |= self._variables(row.get("chat_template_kwargs"), columns)
        is_weighted = any(is_given(message.get("weight")) for message in messages)
        defaults = {"add_generation_prompt": False, "answers_only": is_weighted}
        try:
            prompt = self.prompter.prepare(messages, **{**defaults, **self.options, **columns})
        except Unfilled as error:
            raise PromptError(f"{error}. {_KEEP_COLUMNS}") from error
        except PromptError as error:
            if self.look_up is None and "row_number" in row:
                raise PromptError(f"{error}. If its media are keys, give the collator their store=") from error
            raise
        others = (key for key, value in row.items() if key not in columns and _holds_media(str(key), value))
        if not prompt.items and (stray := next(others, None)):
            raise PromptError(
                f"its {stray!r} would be left out; put media in the messages, or name the column 'images'"
            )
        return prompt

    def _messages(self, row: Mapping[str, Any]) -> list[Any]:
        if is_given(row.get("messages")):
            return as_turns(row["messages"], "messages")
        if is_missing(row.get("prompt")) or is_missing(row.get("completion")):
            only = f", only {', '.join(map(repr, row))}" * bool(row)
            raise PromptError(f'it has no "messages", nor a "prompt" and a "completion"{only}. {_KEEP_COLUMNS}')
        unlearnt = {"weight": 0} if self.options.get("answers_only", True) else {}
        return [
            *({**turn, **unlearnt} for turn in as_turns(row["prompt"], "prompt")),
            *as_turns(row["completion"], "completion"),
        ]

    def _variables(self, given: Any, columns: Mapping[str, Any]) -> dict[str, Any]:
        """A row is data, so it may not set `prepare`'s own keywords, such as `files` or `control_tokens`."""
        if not is_given(given):
            return {}
        if not isinstance(given, Mapping):
            raise PromptError(f"its chat_template_kwargs must be a dict, not {given!r:.50}")
        variables = {str(name): value for name, value in given.items() if not is_missing(value)}
        if taken := variables.keys() & {*inspect.signature(type(self.prompter).prepare).parameters, *BESIDE, *columns}:
            raise PromptError(
                f"its chat_template_kwargs hold {min(taken)!r}, which is a keyword of the collator or a column"
            )
        return variables

    def _stored(self, value: Any) -> Any:
        assert self.look_up is not None
        if isinstance(value, list):
            return list(map(self._stored, value))
        try:
            return self.look_up(value) if isinstance(value, str | int) else value
        except KeyError as error:
            raise PromptError(f"the store has no embedding for {error.args[0]}") from error


def check_answers(messages: Sequence[Mapping[str, Any]]) -> None:
    """A null where an answer should be would teach the model to say nothing."""
    for number, message in enumerate(messages):
        says_nothing = not any(is_given(value) for key, value in message.items() if key not in ("role", "weight"))
        if message.get("role") == "assistant" and says_nothing and is_missing(message.get("content")):
            raise PromptError(f'the answer in message {number} is missing; to teach an empty one, give ""')


def _with_tools_parsed(holder: Mapping[str, Any]) -> dict[str, Any]:
    texts = {key: text for key in TOOL_KEYS if isinstance(text := holder.get(key), str) and text}
    try:
        return {**holder, **{key: parse_json(text) for key, text in texts.items()}}
    except ValueError as error:
        raise PromptError(f"its {' or '.join(texts)} are not JSON: {error}") from error


def as_turns(value: Any, column: str) -> list[Any]:
    """A column's messages. A plain prompt is the user's turn, and a plain completion the assistant's."""
    if isinstance(value, str) and column != "messages":
        return [{"role": "user" if column == "prompt" else "assistant", "content": value}]
    if not isinstance(value, list | tuple) or not all(isinstance(each, Mapping) for each in value):
        raise PromptError(
            f'its {column} must be a list such as [{{"role": "user", "content": ...}}], not {value!r:.50}'
        )
    return list(value)


def _holds_media(key: str, value: Any) -> bool:
    values = value if isinstance(value, list) else [value]
    return any(is_media(each) or (isinstance(each, str) and each and modality_named(key)) for each in values)
