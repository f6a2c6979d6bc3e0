"""Making prompts for one model."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from mmproj.checkpoint import Checkpoint
from mmproj.config import Config, Modality
from mmproj.dialect import Dialect, Speller
from mmproj.embedding import Embedding
from mmproj.errors import PromptError
from mmproj.prompt.batch import Collator, Side
from mmproj.prompt.messages import Access, Media, Message, split
from mmproj.prompt.prompt import Lm, Placed, Prompt
from mmproj.prompt.writer import Writer


class Prompter:
    """Makes prompts from messages whose media are Embeddings. A FrontEnd is one that can also encode them."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Config,
        modalities: tuple[Modality, ...],
        fingerprint: str,
        dialect: Callable[[Config, Speller], Dialect] | None,
    ) -> None:
        self.checkpoint, self.config, self.modalities, self.fingerprint = checkpoint, config, modalities, fingerprint
        self._dialect = dialect

    def prepare(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        max_length: int | None = None,
        truncate: Literal["start", "end"] | None = None,
        fetch: bool = False,
        files: bool = True,
        control_tokens: bool = False,
        answers_only: bool = False,
        chat_template: str | None = None,
        **variables: Any,
    ) -> Prompt:
        """The prompt for one conversation. Other keywords, such as `tools`, are variables of the chat template.

        A prompt longer than `max_length` is refused, unless `truncate` says which end to drop. With `fetch`, http
        addresses are downloaded; without `files`, paths are refused. With `control_tokens`, typed special tokens
        other than media's keep their meaning. With `answers_only`, only the assistant's tokens get labels.
        """
        writer, (plain, media) = self._writer, split(messages, Access(files, fetch))
        embeddings = self._embeddings(media)
        how = {"control_tokens": control_tokens, "chat_template": chat_template, **variables}
        rendered = writer.render(plain, add_generation_prompt=add_generation_prompt, **how)
        ids, items, places = writer.write(rendered, embeddings)
        answers = None
        if answers_only:
            stretches = writer.answers(plain, embeddings, **how)
            answers = torch.from_numpy(np.isin(places, [place for stretch in stretches for place in stretch]))
        prompt = Prompt(ids, items, self._lm, writer.write(rendered, (), expand=False).ids if items else ids, answers)
        if max_length is not None and len(prompt) > max_length and truncate is None:
            raise PromptError(f'the prompt has {len(prompt)} tokens, over {max_length}; pass truncate="start" or "end"')
        return prompt.truncated(max_length, truncate) if max_length is not None and truncate else prompt

    def collator(self, padding_side: Side = "right", **options: Any) -> Collator:
        """A `collate_fn` for fine-tuning. The options are `prepare`'s."""
        return Collator(self, padding_side, options)

    def place(self, input_ids: Tensor | Sequence[int], embeddings: Sequence[Embedding]) -> Prompt:
        """The prompt for ids from your own tokenizer, which must hold one placeholder for each row of each item."""
        ids = torch.as_tensor(input_ids, dtype=torch.int64).cpu()
        if ids.ndim != 1:
            raise PromptError(f"the ids must be those of one prompt, [tokens], not {list(ids.shape)}")
        embeddings = self._embeddings([Media(e.modality, e, f"embedding {at}") for at, e in enumerate(embeddings)])
        items = []
        for token in set(self._lm.tokens.values()):
            own = [each for each in embeddings if self._lm.tokens[each.modality] == token]
            places, lengths = (ids == token).nonzero().flatten(), [len(each) for each in own]
            if len(places) != sum(lengths):
                raise PromptError(f"the ids hold {len(places)} of placeholder {token}, for items of {lengths} rows")
            items += [
                _placed(each, positions.numpy()) for each, positions in zip(own, places.split(lengths), strict=False)
            ]
        return Prompt(ids, tuple(sorted(items, key=lambda item: item.span.start)), self._lm)

    def splice(self, input_ids: Tensor, text_embeddings: Tensor, embeddings: Sequence[Embedding]) -> Tensor:
        """Text embeddings, [tokens, width] or [batch, tokens, width], with the items' rows in their places."""
        if text_embeddings.shape[:-1] != input_ids.shape:
            raise PromptError(
                f"ids of {list(input_ids.shape)} do not match embeddings of {list(text_embeddings.shape)}"
            )
        prompt = self.place(input_ids.flatten(), embeddings)
        if any(item.span[0] // input_ids.shape[-1] != item.span[-1] // input_ids.shape[-1] for item in prompt.items):
            raise PromptError("an item's placeholders run over two rows of the batch; are the embeddings in order?")
        return prompt.splice(text_embeddings.flatten(0, -2)).reshape_as(text_embeddings)

    def for_vllm_chat(self, messages: Sequence[Message], *, fetch: bool = False, files: bool = True) -> list[Any]:
        """The messages for vLLM's chat API, with embeddings in the place of their media."""
        from mmproj.prompt.engines import vllm_messages

        plain, media = split(messages, Access(files, fetch))
        return vllm_messages(self._lm, plain, self._embeddings(media))

    def _embeddings(self, media: Sequence[Media]) -> list[Embedding]:
        for modality, source, place in media:
            if modality not in self.modalities:
                raise PromptError(f"{place} is {modality}, and this model takes {' and '.join(self.modalities)}")
            if isinstance(source, Embedding) and source.modality != modality:
                raise PromptError(f"{place} says {modality}, but holds an embedding of {source.modality}")
            if isinstance(source, Embedding) and source.fingerprint != self.fingerprint:
                raise PromptError(
                    f"{place} was made by another model or other weights (fingerprint {source.fingerprint!r}, "
                    f"not {self.fingerprint!r}); encode it again with this one"
                )
        encoded = iter(self._encode_media([each for each in media if not isinstance(each.source, Embedding)]))
        return [each.source if isinstance(each.source, Embedding) else next(encoded) for each in media]

    def _encode_media(self, media: Sequence[Media]) -> list[Embedding]:
        if media:
            raise PromptError(f"{media[0].place} is not an Embedding, and a prompter has no tower; use mmproj.load")
        return []

    @cached_property
    def _writer(self) -> Writer:
        if self._dialect is None:
            raise PromptError(
                f"{self.config.model_type} feeds no LM here, or was loaded for features: it has no prompts"
            )
        return Writer(self.checkpoint, partial(self._dialect, self.config), self.modalities)

    @cached_property
    def _lm(self) -> Lm:
        dialect = self._writer.dialect
        tokens = {name: slot.token for name, slot in dialect.slots.items()}
        return Lm(self.config.model_type, dialect.handoff, tokens, self._writer.vocabulary.pad, self.checkpoint)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Another process gets a prompter, and never a tower."""
        return Prompter, (self.checkpoint, self.config, self.modalities, self.fingerprint, self._dialect)


def _placed(embedding: Embedding, positions: np.ndarray) -> Placed:
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    return Placed(embedding, tuple(range(run[0], run[-1] + 1) for run in runs), range(positions[0], positions[-1] + 1))
