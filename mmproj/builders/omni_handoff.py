"""How Qwen's Omni models take prompts: by time, row and column, with a video's sound among its frames."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, islice
from typing import Any

import torch
from torch import Tensor

from mmproj.builders.family import thinker, token_id
from mmproj.builders.grid_handoff import GridHandoff
from mmproj.builders.towers.qwen_vit import placeholders
from mmproj.errors import PromptError
from mmproj.spec.config import Config, Modality
from mmproj.spec.dialect import Dialect, Placeholder, Speller, Weave
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Rule, rule


@dataclass(frozen=True)
class OmniHandoff(GridHandoff):
    """A family's subclass says how a clip's rows follow from its frames."""

    tables: tuple[str, ...] = "thinker.model.embed_tokens", *GridHandoff.tables
    per_second: float = 25
    """Positions in time, which are also a clip's rows."""
    woven: bool = False
    seconds_per_turn: float | None = None
    """With None, each position in time is a turn."""

    def frames(self, rows: int) -> int:
        """A count of mel frames that gives that many rows."""
        raise NotImplementedError

    def turns(self, times: Iterable[float]) -> Iterable[float]:
        """From the rising positions in time of an item's rows, the turn of each. In one turn, video goes first."""
        if (length := self.turn_length) is None:
            return times
        # The turn moves on by one at the most from row to row, however far the time has.
        return islice(accumulate(times, lambda turn, time: turn + (time >= (turn + 1) * length), initial=0.0), 1, None)

    @property
    def turn_length(self) -> int | None:
        """In positions."""
        return None if self.seconds_per_turn is None else int(self.per_second * self.seconds_per_turn)

    def token_inputs(self, token_types: Tensor) -> dict[str, Tensor]:
        return {}

    def item_inputs(self, embeddings: Sequence[Embedding]) -> dict[str, Any]:
        if embeddings[0].modality == "audio":
            frames = torch.tensor([self.frames(len(each)) for each in embeddings])
            return {"feature_attention_mask": torch.arange(int(frames.max())) < frames[:, None]}
        inputs: dict[str, Any] = super().item_inputs(embeddings)
        if embeddings[0].modality == "video":
            inputs["video_second_per_grid"] = torch.tensor(
                list(map(self.piece_seconds, embeddings)), dtype=torch.float32
            )
            inputs |= {"use_audio_in_video": True} if self.woven else {}
        return inputs

    def time_positions(self, embedding: Embedding, pieces: int) -> Tensor:
        seconds = self.piece_seconds(embedding) if embedding.modality == "video" else 0.0
        return (torch.arange(pieces) * torch.tensor(seconds, dtype=torch.float32) * self.per_second).long()

    def positions(self, length: int, runs: Sequence[tuple[range, Embedding]]) -> Tensor:
        """A clip's rows count as text does."""
        self._refuse_woven(each for _, each in runs)
        return super().positions(length, [(run, each) for run, each in runs if each.modality != "audio"])

    @property
    def rule(self) -> Rule | None:
        return None if self.woven else rule("omni_grid", per_second=self.per_second)

    def vllm_facts(self, embedding: Embedding) -> dict[str, Tensor]:
        self._refuse_woven([embedding])
        if embedding.modality == "audio":
            return {"audio_feature_lengths": torch.tensor(self.frames(len(embedding)))}
        facts = super().vllm_facts(embedding)
        return {name.replace("video_second_per_grid", "second_per_grid_ts"): fact for name, fact in facts.items()}

    def _refuse_woven(self, embeddings: Iterable[Embedding]) -> None:
        if self.woven and any(each.modality == "video" for each in embeddings):
            raise PromptError("only transformers' model places a video woven with its sound; use for_transformers()")

    def runs(self, video: Embedding, sound: Embedding) -> list[tuple[Modality, int]]:
        """The rows of the two, in the order of their turns."""
        seconds = self.piece_seconds(video)
        times = (at * seconds * self.per_second for at, piece in enumerate(video.pieces) for _ in range(piece.tokens))
        rows: list[tuple[float, Modality]] = [(turn, "video") for turn in self.turns(times)]
        rows += [(turn, "audio") for turn in self.turns(range(len(sound)))]
        in_order = (modality for _, modality in sorted(rows, key=lambda row: row[0]))
        return [(modality, len(list(alike))) for modality, alike in groupby(in_order)]


def omni_dialect(config: Config, spell: Speller, kind: Callable[..., OmniHandoff]) -> Dialect:
    """`kind` makes the family's hand-off from the fields that both share."""
    model_type, config = config.model_type.removesuffix("_thinker"), thinker(config)
    vision, woven = config.model.section("vision_config"), config.audio.get("use_audio_in_video", False)
    handoff = kind(
        model_type=f"{model_type}_thinker",
        merge=vision.positive("spatial_merge_size", 2),
        group=vision.positive("temporal_patch_size", 2),
        per_second=config.model.positive("position_id_per_seconds", 25.0),
        woven=woven,
    )
    start, end = spell(token_id(config, "audio_start", 151_647)), spell(token_id(config, "audio_end", 151_648))
    marks = placeholders(config, spell) | {
        "audio": Placeholder(token_id(config, "audio", 151_646), delimiters=(start, end))
    }
    opening, closing = marks["video"].delimiters

    def weave(video: Embedding, sound: Embedding) -> Weave:
        return [opening + start, *handoff.runs(video, sound), end + closing]

    if not woven:
        return Dialect(marks, handoff)
    timing = {"per_second": handoff.per_second, "turn_length": handoff.turn_length}
    marks["video"] = marks["video"]._replace(rule=rule("woven", start=opening + start, end=end + closing, **timing))
    return Dialect(marks, handoff, weave=weave)
