"""What a family of models consists of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from mmproj.builders.builder import Builder
from mmproj.hir import Node
from mmproj.spec.config import Config
from mmproj.spec.dialect import Dialect, Speller
from mmproj.spec.geometry import Cutter, Sampler, Windows
from mmproj.spec.stock import Stock

Geometry = TypeVar("Geometry")


@dataclass(frozen=True)
class Encoder(Generic[Geometry]):
    """How a family takes one modality."""

    build: Callable[[Config, Builder], Node]
    geometry: Callable[[Config], Geometry]
    section: str | None
    """The part of config.json without which a checkpoint lacks this modality."""
    options: tuple[str, ...] = ()
    """The preprocessing settings that a caller may change."""
    stock: type[Stock] = Stock
    """How transformers computes the same."""


@dataclass(frozen=True)
class Family:
    image: Encoder[Cutter] | None = None
    video: Encoder[Sampler] | None = None
    audio: Encoder[Windows] | None = None
    dialect: Callable[[Config, Speller], Dialect] | None = None
    """None for a tower that has no LM."""
    spellings: tuple[tuple[str, str], ...] = ()
    """Prefixes of the published tensor names, each with another that transformers may write in its place."""


def lm_width(config: Config, default: int) -> int:
    return config.model.section("text_config").positive("hidden_size", default)


def token_id(config: Config, name: str, default: int) -> int:
    """Older configs call it an index."""
    return config.model.get(f"{name}_token_id", config.model.get(f"{name}_token_index", default))
