"""What a family of models consists of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mmproj.builders.builder import Builder
from mmproj.hir import Node, Spelling
from mmproj.spec.config import Config
from mmproj.spec.dialect import Dialect, Speller
from mmproj.spec.geometry import Cutter, Sampler, Windows
from mmproj.spec.stock import Stock


@dataclass(frozen=True)
class Encoder[Geometry]:
    """How a family takes one modality."""

    build: Callable[[Config, Builder], Node]
    """The graph from pieces to their tokens."""
    geometry: Callable[[Config], Geometry]
    """How an item is cut into pieces."""
    section: str | None
    """The part of config.json without which a checkpoint lacks this modality."""
    options: tuple[str, ...] = ()
    """The preprocessing settings that a caller may change."""
    stock: type[Stock] = Stock
    """How transformers computes the same."""
    join: Callable[[Config, Builder], Node] | None = None
    """A second graph, which runs once over the tokens of an item's pieces: to unpad, resample or separate them."""
    among_several: Mapping[str, Any] = field(default_factory=dict)
    """Options for an item that shares its prompt with others of its modality, unless the caller has set them."""


@dataclass(frozen=True)
class Family:
    """A kind of model. Any that a file in `families/` holds under a name is found."""

    model_types: tuple[str, ...]
    image: Encoder[Cutter] | None = None
    video: Encoder[Sampler] | None = None
    audio: Encoder[Windows] | None = None
    dialect: Callable[[Config, Speller], Dialect] | None = None
    """None for a tower that has no LM."""
    spellings: tuple[Spelling, ...] = ()
    """The other names under which the published tensors may be saved."""
    when: Callable[[Config], bool] | None = None
    """For a family that shares a model type with another: which configs are its own."""
    revision: int = 1
    """Raise it when the family's results change, so that what was stored before is not mixed with them."""
    stock_class: str = "AutoModel"
    """The class of transformers that loads its published checkpoints."""


def lm_width(config: Config, default: int) -> int:
    return config.model.section("text_config").positive("hidden_size", default)


def token_id(config: Config, name: str, default: int) -> int:
    """Older configs call it an index."""
    return config.model.get(f"{name}_token_id", config.model.get(f"{name}_token_index", default))


def thinker(config: Config) -> Config:
    """For a checkpoint that may also hold models that speak: the config of the part that reads and writes."""
    return replace(config, model=config.model.section("thinker_config")) if "thinker_config" in config.model else config
