"""Making prompts for one model."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from mmproj.checkpoint import Checkpoint
from mmproj.errors import MediaError, PromptError
from mmproj.media.pieces import MAX_TOKENS
from mmproj.prompt.access import Access, Files
from mmproj.prompt.answers import Answers
from mmproj.prompt.collator import Collator
from mmproj.prompt.engines.decoder import decoder_keywords
from mmproj.prompt.engines.training import training_keywords
from mmproj.prompt.engines.transformers import Side
from mmproj.prompt.engines.vllm import vllm_messages
from mmproj.prompt.messages import BESIDE, Message, split
from mmproj.prompt.order import as_shown
from mmproj.prompt.parts import Media
from mmproj.prompt.placement import Lm, Placed, check_labels
from mmproj.prompt.prompt import Prompt
from mmproj.prompt.towers import TowerSample
from mmproj.prompt.writer import Writer
from mmproj.spec.config import Config, Modality
from mmproj.spec.dialect import Dialect, Speller
from mmproj.spec.embedding import Embedding
from mmproj.store import open_store


class Prompter:
    """Makes prompts from messages whose media are Embeddings. A FrontEnd is one that can also encode them.

    `load_prompter` makes one.

    Attributes:
        config: The model's settings.
        modalities: Those that the model takes.
        fingerprint: Of the front end whose embeddings it takes.
        tower: A sample of that front end's weights, by which a model with other ones is refused.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Config,
        modalities: tuple[Modality, ...],
        fingerprint: str,
        made_earlier: Callable[[Embedding], bool],
        dialect: Callable[[Config, Speller], Dialect] | None,
        tower: TowerSample,
    ) -> None:
        self.checkpoint, self.config, self.modalities, self.fingerprint = checkpoint, config, modalities, fingerprint
        self._dialect, self.tower = dialect, tower
        self._made_earlier = made_earlier  # for embeddings that were stored under an older kind of fingerprint

    def prepare(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        max_length: int | None = None,
        truncate: Literal["start", "end"] | None = None,
        fetch: bool = False,
        files: Files = False,
        control_tokens: bool = False,
        answers_only: bool = False,
        chat_template: str | None = None,
        **others: Any,
    ) -> Prompt:
        """The prompt for one conversation. All that is passed is used, or refused with a PromptError.

        Args:
            messages: Each has a "role" and a "content": text, or a list of text and media.
            add_generation_prompt: Open the assistant's turn. It is on unless `continue_final_message` is.
            continue_final_message: Leave the last message open, for the model to go on with.
            max_length: A longer prompt is refused before anything is encoded, unless `truncate` names an end to drop.
            fetch: Download http addresses.
            files: Let strings name files: any if True, or those under this folder. A `Path` always may.
            control_tokens: Let typed text open and close turns. It can never stand for media.
            answers_only: Give labels to the assistant's tokens alone, but for turns whose "weight" is 0.
            chat_template: Jinja, in the place of the model's own.
            others: `images`, `audios` or `videos` for the messages' placeholders; and the template's variables.

        Raises:
            PromptError: If the messages make no prompt, or hold an embedding of another model.
            MediaError: If an item cannot be read, or the model cannot take it.

        Example:
            front.prepare([{"role": "user", "content": [Path("photo.jpg"), "What is this?"]}])
        """
        flags = continue_final_message, fetch, control_tokens, answers_only
        if not all(isinstance(flag, bool) for flag in flags) or not isinstance(add_generation_prompt, bool | None):
            raise PromptError("prepare's switches take True or False")
        if add_generation_prompt and continue_final_message:
            raise PromptError("add_generation_prompt opens a new turn, and continue_final_message keeps the last open")
        if (max_length is None and truncate) or not isinstance(max_length, int | np.integer | None):
            raise PromptError("max_length must be a count of tokens, and truncate needs one")
        writer, variables = self._writer, {name: value for name, value in others.items() if name not in BESIDE}
        template = writer.template(chat_template, variables)
        plain, media = split(messages, others, Access(files, fetch), self.modalities)
        outlines = self._outlines(media, max_length, truncate is not None)

        weights = [each.pop("weight") if answers_only and each.get("weight") in (0, 1) else 1 for each in plain]
        unlearnt = {number for number, weight in enumerate(weights) if not weight}
        chat, opens = writer.chat(plain, template, variables, control_tokens), add_generation_prompt is not False
        rendered = chat.continued() if continue_final_message else chat.render(opens)
        learnt = list[range]()
        if answers_only:
            answers = Answers(chat, writer.vocabulary.stops, writer.dialect.tool_results)
            rendered = rendered if opens or continue_final_message else answers.with_last_stop(rendered)
            learnt = answers.within(rendered, continue_final_message or not opens, unlearnt)
        ids, items, chosen = writer.write(rendered.text, as_shown(outlines, plain, chat), learnt)
        unexpanded = torch.tensor(writer.vocabulary.encode(rendered.text).ids, device="cpu") if items else ids
        prompt = Prompt(ids, items, self.lm, unexpanded, chosen if answers_only else None)
        if max_length is not None and truncate is not None:
            prompt = prompt.truncated(max_length, truncate)
        elif max_length is not None and len(prompt) > max_length:
            raise _too_long(f"{len(prompt)} tokens", max_length)
        if answers_only:
            check_labels(prompt, "the prompt")
        return self._with_values(prompt, dict(zip(outlines, media, strict=True)))

    def collator(
        self,
        padding_side: Side = "right",
        *,
        store: Any = None,
        model: Any = None,
        short_logits: bool = False,
        **options: Any,
    ) -> Collator:
        """A `collate_fn` for fine-tuning, or a trainer's `data_collator`.

        Args:
            padding_side: "right" to train.
            store: A store, or the folders of one or more. Strings in a row's media columns are then its keys.
            model: A transformers model. The collator then gives that model's keywords, and not a Batch.
            short_logits: Let the model skip the logits before the first label, which saves time and memory and
                leaves the loss as it is. The labels are then as short as the logits.
            options: Those of `prepare`, such as `answers_only` and `max_length`.

        Raises:
            PromptError: If an option is not known, or the model is another than this front end's.

        Example:
            collate = mmproj.load_prompter(name).collator(store="store", model=lm, answers_only=True)
            Trainer(lm, TrainingArguments(remove_unused_columns=False), collate, rows).train()
        """
        own = inspect.signature(self.prepare).parameters.keys() - {"others"}
        self._writer.template(options.get("chat_template"), {k: v for k, v in options.items() if k not in own})
        opened = store if store is None or isinstance(store, Mapping) else open_store(store)
        if short_logits and model is None:
            raise PromptError("short_logits is a matter of the model's keywords, so it needs model=")
        keywords = None if model is None else training_keywords(model, self.lm, short_logits)
        return Collator(self, padding_side, options, None if opened is None else opened.__getitem__, keywords)

    def for_decoder(self, clips: Embedding | Sequence[Embedding], model: Any) -> dict[str, Any]:
        """For a speech model whose decoder attends to the embedding: the keywords of `model.generate` or `model`.

        Each window of each clip is a row of the batch, in order. So a long clip's text is that of its rows, joined.

        Args:
            clips: One embedding, or several.
            model: A transformers model. Its encoder is not run.

        Raises:
            PromptError: If the model or an embedding is another than this front end's, or a clip has been trimmed.

        Example:
            tokens = model.generate(**front.for_decoder(front.encode_audio("talk.flac"), model))
            text = "".join(tokenizer.batch_decode(tokens, skip_special_tokens=True))
        """
        listed = [clips] if isinstance(clips, Embedding) else list(clips)
        if not listed or not all(isinstance(each, Embedding) for each in listed):
            raise PromptError("for_decoder takes one or more embeddings, such as encode_audio gives")
        for number, clip in enumerate(listed):
            self._check(Media("audio", clip, f"clip {number}"))
        return decoder_keywords(model, listed, self.config.model_type, self.tower)

    def place(self, input_ids: Tensor | Sequence[int], embeddings: Sequence[Embedding]) -> Prompt:
        """The prompt for ids from your own tokenizer, which must hold one placeholder for each row of each item.

        Raises:
            PromptError: If the counts differ, or an embedding is of another model.
        """
        ids = torch.as_tensor(input_ids, dtype=torch.int64, device="cpu")
        if ids.ndim != 1:
            raise PromptError(f"the ids must be those of one prompt, [tokens], not {list(ids.shape)}")
        for number, embedding in enumerate(embeddings):
            self.check(embedding, f"embedding {number}")
        items = []
        for token in set(self.lm.tokens.values()):
            own = [each for each in embeddings if self.lm.tokens[each.modality] == token]
            places, lengths = (ids == token).nonzero().flatten(), [len(each) for each in own]
            if len(places) != sum(lengths):
                raise PromptError(f"the ids hold {len(places)} of placeholder {token}, for items of {lengths} rows")
            items += [
                _placed(each, positions.numpy()) for each, positions in zip(own, places.split(lengths), strict=False)
            ]
        return Prompt(ids, tuple(sorted(items, key=lambda item: item.span.start)), self.lm)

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

    def for_vllm_chat(self, messages: Sequence[Message], *, fetch: bool = False, files: Files = False) -> list[Any]:
        """The messages for vLLM's chat API, with embeddings in the place of their media."""
        plain, media = split(messages, {}, Access(files, fetch is True), self.modalities)
        self._outlines(media)
        return vllm_messages(self.lm, plain, self._embeddings(media))

    def check(self, embedding: Embedding, name: str = "the embedding") -> None:
        """Raise PromptError, with this name in it, unless this model made the embedding."""
        self._check(Media(embedding.modality, embedding, name))

    def _check(self, media: Media) -> None:
        modality, source, place = media.modality, media.source, media.place
        if modality not in self.modalities:
            raise PromptError(f"{place} is {modality}, and this model takes {' and '.join(self.modalities)}")
        if isinstance(source, Embedding) and source.modality != modality:
            raise PromptError(f"{place} says {modality}, but holds an embedding of {source.modality}")
        if isinstance(source, Embedding) and source.fingerprint != self.fingerprint and not self._made_earlier(source):
            raise PromptError(
                f"{place} was made by another model: other weights, or other settings for its tower "
                f"(fingerprint {source.fingerprint!r}, not {self.fingerprint!r}); encode it again with this one"
            )

    def _outlines(self, media: Sequence[Media], max_length: int | None = None, cuts: bool = False) -> list[Embedding]:
        """Each item's layout, from its header. A small request can stand for hours of work, so it is measured first."""
        outlines, tokens, most = [], 0, max(max_length or 0, MAX_TOKENS)
        for each in media:
            self._check(each)
            outlines.append(each.source if isinstance(each.source, Embedding) else self._outline(each))
            tokens += 0 if outlines[-1] is each.source else len(outlines[-1])
            if max_length is not None and tokens > max_length and not cuts:
                raise _too_long(f"at least {tokens} tokens", max_length)
            if tokens > most:
                raise PromptError(
                    f"the media are past the limit of {most:,} tokens; pass a max_length that allows them"
                )
        return outlines

    def _with_values(self, prompt: Prompt, media_of: dict[Embedding, Media]) -> Prompt:
        """Only the items that the prompt has kept are encoded."""
        media, items = [media_of[item.embedding] for item in prompt.items], []
        for item, each, embedding in zip(prompt.items, media, self._embeddings(media), strict=True):
            if len(embedding) != len(item.embedding):
                raise MediaError(f"{each.place} is not what its header says, or changed while it was being read")
            items.append(item._replace(embedding=embedding))
        return replace(prompt, items=tuple(items))

    def _embeddings(self, media: Sequence[Media]) -> list[Embedding]:
        encoded = iter(self._encode_media([each for each in media if not isinstance(each.source, Embedding)]))
        return [each.source if isinstance(each.source, Embedding) else next(encoded) for each in media]

    def _outline(self, media: Media) -> Embedding:
        raise PromptError(
            f"{media.place} is not an Embedding, and a prompter has no tower; "
            "use mmproj.load, or for a DataLoader's workers mmproj.precompute or mmproj.connect"
        )

    def _encode_media(self, media: Sequence[Media]) -> list[Embedding]:
        return list(map(self._outline, media))  # a prompter has no tower, so any item raises

    @property
    def makes_prompts(self) -> bool:
        """False for a tower that feeds no LM, and for features."""
        return self._dialect is not None

    @cached_property
    def _writer(self) -> Writer:
        if self._dialect is None:
            raise PromptError(
                f"{self.config.model_type} feeds no LM here, or was loaded for features: it has no prompts"
            )
        return Writer(self.checkpoint, partial(self._dialect, self.config), self.modalities)

    @cached_property
    def lm(self) -> Lm:
        """What is known of the LM that its prompts are for."""
        dialect = self._writer.dialect
        tokens = {name: each.token for name, each in dialect.placeholders.items()}
        return Lm(
            self.config.model_type, dialect.handoff, tokens, self._writer.vocabulary.pad, self.checkpoint, self.tower
        )

    def _for_workers(self) -> "Prompter":
        """What a collator takes along to a DataLoader's workers."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Another process makes each cached property for itself, if it comes to need it."""
        kind = type(self)
        return {name: x for name, x in vars(self).items() if not isinstance(getattr(kind, name, None), cached_property)}


def _too_long(length: str, max_length: int) -> PromptError:
    return PromptError(f'the prompt has {length}, over {max_length}; pass truncate="start" or "end"')


def _placed(embedding: Embedding, positions: np.ndarray) -> Placed:
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    return Placed(embedding, tuple(range(run[0], run[-1] + 1) for run in runs), range(positions[0], positions[-1] + 1))
