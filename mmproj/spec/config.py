"""A checkpoint's settings, read with their types checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

from mmproj.errors import ConfigError

Modality = Literal["image", "video", "audio"]


@dataclass(frozen=True)
class Settings:
    """One JSON object. A key that is absent or null takes the default that the reader gives."""

    origin: str
    values: Mapping[str, Any] = field(default_factory=dict, repr=False)
    published: bool = True
    """False if the checkpoint has no file with these settings."""
    options: frozenset[str] = frozenset()
    """The keys that the caller has set."""
    read: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """The values that have been asked for, defaults included, which is what a store of version 1 recorded."""
    prefix: str = ""

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get[T](self, key: str, default: T) -> T:
        """The value, which must be of the same kind as the default."""
        value = self.values[key] if key in self else default
        if not _same_kind(value, default):
            raise self.refusal(key, f"expected something like {default!r}")
        if not isinstance(value, dict):
            self.read[self.prefix + key] = value
        return cast(T, _frozen(value))

    def positive[T](self, key: str, default: T) -> T:
        value = self.get(key, default)
        if not 0 < cast(float, value) < float("inf"):
            raise self.refusal(key, "it must be positive")
        return value

    def choice[T](self, key: str, default: Any, choices: Mapping[Any, T]) -> T:
        if (value := self.get(key, default)) not in choices:
            raise self.refusal(key, f"mmproj implements {', '.join(map(repr, choices))}")
        return choices[value]

    def require(self, **implemented: Any) -> None:
        """Refuse any other value for settings that change the result."""
        for key, value in implemented.items():
            if key in self and _frozen(self.values[key]) != _frozen(value):
                raise self.refusal(key, f"mmproj implements only {value!r}")

    def section(self, key: str) -> Settings:
        return Settings(
            f"{self._origin_of(key)}, {key}", self.get(key, {}), read=self.read, prefix=f"{self.prefix}{key}."
        )

    def updated(self, values: Mapping[str, Any]) -> Settings:
        return replace(self, values={**self.values, **values}, options=self.options | set(values))

    def or_refuse(self) -> Settings:
        """These settings, for a family whose checkpoints differ too much for defaults to stand in for the file."""
        if not self.published:
            raise ConfigError(f"{self.origin} is missing; copy it from the model that this checkpoint was trained from")
        return self

    def refusal(self, key: str, reason: str) -> ConfigError:
        return ConfigError(f"{key}={self.values.get(key)!r} ({self._origin_of(key)}) is not supported: {reason}")

    def _origin_of(self, key: str) -> str:
        return "your options" if key in self.options else self.origin


def _frozen(value: object) -> object:
    """JSON's lists as tuples."""
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _same_kind(value: object, default: object) -> bool:
    if isinstance(default, tuple):
        return isinstance(value, list | tuple) and all(_same_kind(part, like) for like in default[:1] for part in value)
    if isinstance(default, float):
        return isinstance(value, int | float) and not isinstance(value, bool)
    return isinstance(value, type(default)) and isinstance(value, bool) == isinstance(default, bool)


@dataclass(frozen=True, eq=False)
class Config:
    """The model's settings, and those for preprocessing each modality. `load_config` makes one.

    Attributes:
        model: From config.json.
        image, video, audio: From the processors' files, with the caller's options.
    """

    model: Settings
    image: Settings
    video: Settings
    audio: Settings
    graph: Mapping[str, Any] | None = field(default=None, repr=False)
    """A bundle's own saved graph, which stands in for the family's."""
    processor: Settings = field(default=Settings("processor_config.json"), repr=False)
    """The settings of the processor as a whole, which say how items are written into a prompt."""

    def files(self) -> dict[str, Any]:
        """JSON files that give these settings again, the caller's options included."""
        parts = {"image_processor": self.image, "video_processor": self.video, "feature_extractor": self.audio}
        blocks = {block: part.values for block, part in parts.items() if part.values}
        return {"config.json": self.model.values, "processor_config.json": {**self.processor.values, **blocks}}

    @property
    def model_type(self) -> str:
        """As config.json states it."""
        return self.model.get("model_type", "")

    @property
    def stored_dtype(self) -> str:
        """The dtype that the config states for the weights."""
        return str(self.model.values.get("dtype") or self.model.values.get("torch_dtype") or "float32")

    @staticmethod
    def of(files: Mapping[str, Mapping[str, Any]]) -> Config:
        """From a checkpoint's parsed JSON files, by name."""
        processor = Settings("processor_config.json", files.get("processor_config.json", {}))
        plain = {key: value for key, value in processor.values.items() if not isinstance(value, dict)}

        def preprocessing(blocks: tuple[str, ...], *names: str) -> Settings:
            nested = (Settings(f"{processor.origin}, {b}", processor.get(b, {})) for b in blocks if b in processor)
            flat = (Settings(name, files[name]) for name in (*names, "preprocessor_config.json") if name in files)
            return next(nested, None) or next(flat, Settings("preprocessor_config.json", published=False))

        return Config(
            model=Settings("config.json", files["config.json"]),
            image=preprocessing(("image_processor",)),
            video=preprocessing(("video_processor",), "video_preprocessor_config.json"),
            audio=preprocessing(("feature_extractor", "audio_processor")),
            graph=files.get(GRAPH_FILE),
            processor=Settings(processor.origin, plain),
        )


GRAPH_FILE = "mmproj_graph.json"
CONFIG_FILES = (
    GRAPH_FILE,
    "config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
PROMPT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "tekken.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
)
