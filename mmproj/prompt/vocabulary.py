"""A checkpoint's tokenizer, with a way to keep typed text from ever becoming a control token.

A special token is matched in the raw text, before the text is normalised. So typed text gets a Unicode
noncharacter inside anything that looks like one, and the normaliser takes that out again.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer, normalizers

from mmproj.checkpoint import Checkpoint
from mmproj.errors import CheckpointError, PromptError
from mmproj.prompt.tekken import from_tekken

BREAK = "\ufdd0"
SPELT_BREAK = r"\ufdd0"
"""What becomes of it where a template writes a value as Python, or as JSON in ASCII."""
_GENERATION = "generation_config.json"
_ENDS = ("bos_token", "eos_token", "pad_token", "unk_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.settings: dict[str, Any] = {}
        for file in ("special_tokens_map.json", "tokenizer_config.json"):
            self.settings |= checkpoint.read_json(file) if file in checkpoint.files else {}
        if "tokenizer.json" in checkpoint.files:
            self.tokenizer = _parsed(checkpoint.read_text("tokenizer.json"))
        elif "tekken.json" in checkpoint.files:
            self.tokenizer = from_tekken(checkpoint.read_json("tekken.json"))
            self.settings |= {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
        else:
            raise CheckpointError(f"{checkpoint.files.name} has no tokenizer.json, which prompts need; copy it there")
        self.named = _named_tokens(self.settings)
        self._complete()
        self.has_own_tags = "tokenizer.json" in checkpoint.files
        """Mistral's library never reads a special token from text."""
        generation = checkpoint.read_json(_GENERATION) if _GENERATION in checkpoint.files else {}
        ids = [*_token_ids(generation), *_token_ids(checkpoint.config.model.values)]
        roles = [(key, text) for key, id in ids if id >= 0 and (text := self.tokenizer.id_to_token(id))]
        roles += [(key, self.named[key]) for key in _ENDS if key in self.named]
        self.reserved = {text for _, text in roles}
        """The tokens that start, end or pad a text, and all others that the configs name."""
        self.stops = {text for key, text in roles if key in ("eos_token", "eos_token_id")}
        """Those at which generating stops."""

    def _complete(self) -> None:
        tokenizer = self.tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()
        for _, token in sorted(self.settings.get("added_tokens_decoder", {}).items(), key=lambda pair: int(pair[0])):
            if tokenizer.token_to_id(token["content"]) is None:
                tokenizer.add_tokens([AddedToken(token["content"], **{f: token[f] for f in _FLAGS if f in token})])
        mend = normalizers.Replace(BREAK, "")
        tokenizer.normalizer = normalizers.Sequence([mend, tokenizer.normalizer]) if tokenizer.normalizer else mend
        self.reserve(token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special)

    def reserve(self, tokens: Iterable[str]) -> None:
        """Make these special tokens that are matched in the raw text only."""
        known = {token.content: token for token in self.tokenizer.get_added_tokens_decoder().values()}
        for content in tokens:
            if (token := known.get(content)) is None or token.normalized or not token.special:
                strips = {"lstrip": token.lstrip, "rstrip": token.rstrip} if token else {}
                self.tokenizer.add_special_tokens([AddedToken(content, normalized=False, special=True, **strips)])

    @property
    def specials(self) -> list[str]:
        return [token.content for token in self.tokenizer.get_added_tokens_decoder().values() if token.special]

    @property
    def pad(self) -> int:
        return self.tokenizer.token_to_id(self.named.get("pad_token") or self.named.get("eos_token", "")) or 0

    def spell(self, token: int) -> str:
        if (text := self.tokenizer.id_to_token(token)) is None:
            raise CheckpointError(f"the tokenizer has no token {token}, which the config names; they are of two models")
        return text

    def encode(self, text: str) -> Encoding:
        """The tokenizer adds its own first token unless the template has written it."""
        has_start = "bos_token" in self.named and text.startswith(self.named["bos_token"])
        try:
            return self.tokenizer.encode(text, add_special_tokens=not has_start)
        except TypeError as error:
            raise PromptError("the messages hold a lone surrogate, which is not valid Unicode text") from error


def _parsed(text: str) -> Tokenizer:
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # the library has no class of its own
        raise CheckpointError(f"tokenizer.json cannot be read: {error}") from error


def _token_ids(settings: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _token_ids(value)
        elif key.endswith(("_token_id", "_token_index")):
            yield from ((key, id) for id in (value if isinstance(value, list) else [value]) if isinstance(id, int))


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """bos_token and the like, which templates use as variables."""
    extras = (settings.get(key) for key in ("extra_special_tokens", "model_specific_special_tokens"))
    merged = {key: value for part in (*extras, settings) if isinstance(part, Mapping) for key, value in part.items()}
    texts = {key: value.get("content") if isinstance(value, Mapping) else value for key, value in merged.items()}
    return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}


def escaper(tokens: Iterable[str]) -> Callable[[Any], Any]:
    """A function that breaks these tokens in every string of a nested value."""
    tokens = {*tokens, SPELT_BREAK}
    # A string that ends with the start of a token could be completed by whatever comes next.
    starts = {token[:length] for token in tokens for length in range(1, len(token))}
    whole, partial = ("|".join(map(re.escape, texts)) or "(?!)" for texts in (tokens, starts))
    firsts = re.escape("".join({token[0] for token in tokens}))
    pattern = re.compile(rf"(?=[{firsts}])(?=(?:{whole})|(?:{partial})\s*\Z).", re.DOTALL)

    def escape(value: Any) -> Any:
        if isinstance(value, str):
            return pattern.sub(rf"\g<0>{BREAK}", value)
        if isinstance(value, Mapping):
            return {escape(key): escape(each) for key, each in value.items()}
        return list(map(escape, value)) if isinstance(value, list | tuple) else value

    return escape
