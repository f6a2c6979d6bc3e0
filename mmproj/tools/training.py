"""Graphs as torch modules whose chosen weights train."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from mmproj import builders, runtime
from mmproj.builders.heads import PREFIX, Head, attach
from mmproj.encoding.opening import open_checkpoint
from mmproj.encoding.pipeline import Item, Pipeline
from mmproj.encoding.recipe import Recipe
from mmproj.errors import CheckpointError, ConfigError
from mmproj.hir import Module, ProjectionGraph, Role, SizesLike
from mmproj.hir.serial import to_json
from mmproj.media.cells import source_in
from mmproj.media.source import blaming, name_of
from mmproj.plumbing.threads import ahead
from mmproj.runtime.tracing import untraced
from mmproj.spec.config import GRAPH_FILE, Config, Modality
from mmproj.tools.bundles import Place, new_bundle


class _Trained(Mapping[str, Tensor]):
    """A module's parameters as they are now, by their names in the graph, and in the float32 that it expects."""

    def __init__(self, module: nn.Module, names: Collection[str]) -> None:
        self._module, self._names = module, names

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return getattr(self._module, _attribute(name)).float()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _attribute(name: str) -> str:
    return name.replace(".", "/")  # torch keeps the dot for submodules


class GraphModule(nn.Module):
    """A graph whose chosen weights are float32 parameters. It moves, copies and pickles as any torch module does.

    Args:
        graph: From a builder, or from `attach`.
        weights: A checkpoint, or any mapping of name to tensor.
        train: The prefixes of the weights that train. The rest stay frozen.
        device: Any of torch's.
        dtype: That of the matrix products.

    Raises:
        ConfigError: If a prefix names no weight.
        CheckpointError: If a weight is missing or misshapen.
    """

    def __init__(
        self,
        graph: ProjectionGraph,
        weights: Mapping[str, Tensor],
        train: str | Iterable[str],
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "float32",
    ) -> None:
        super().__init__()
        prefixes, self.graph = (train,) if isinstance(train, str) else tuple(train), graph
        if idle := [prefix for prefix in prefixes if not any(name.startswith(prefix) for name in graph.hir.weights)]:
            raise ConfigError(f"no weight of the graph starts with {idle[0]!r}; see graph.input_keys")
        stored = runtime.checked(self._modules_to_bind(graph.hir), weights)
        target = runtime.target_for(device, dtype, runtime.stored_dtype(stored))
        self._device, self._dtype = target.device, target.dtype
        self._names = [name for name in stored if name.startswith(prefixes)]
        for name in self._names:
            trained = stored.pop(name).to(self._device, torch.float32, copy=True)
            self.register_parameter(_attribute(name), nn.Parameter(trained))
        # Copies, since they are bound again after a move, and the caller's may have changed by then.
        self._frozen = {name: tensor.to("cpu", copy=True) for name, tensor in stored.items()}
        self._bind()

    def _bind(self) -> None:
        modules, trained = self._modules_to_bind(self.graph.hir), _Trained(self, self._names)
        shapes_only = {name: torch.zeros(()).expand(self.graph.hir.weights[name]) for name in trained}
        self._plans = runtime.bind_all(modules, self._frozen | shapes_only, self._device, self._dtype, trained=trained)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """torch calls this for `to`, `cuda`, `half` and the like. What `fn` does to a sample says where we go."""
        sample = fn(torch.empty(0, device=self._device, dtype=self._dtype))
        target = runtime.target_for(sample.device, sample.dtype)
        super()._apply(fn, recurse)
        if (target.device, target.dtype) != (self._device, self._dtype):
            self._device, self._dtype = target.device, target.dtype
            self._bind()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_plans", "_pipeline")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._device = next(
            (parameter.device for parameter in self.parameters()), self._device
        )  # torch.load may move it
        self._bind()

    def _modules_to_bind(self, hir: Module) -> list[Module]:
        return [hir.select([hir.main])]

    def forward(self, media: Any, sizes: SizesLike | None = None) -> Any:
        """[tokens, width], from what `graph_inputs` gives."""
        return self._plans[0](media, sizes)

    def weights(self) -> dict[str, Tensor]:
        """All of them by their names in the graph, as they now are: what `bind` takes.

        Raises:
            CheckpointError: If FSDP or DeepSpeed has left this process only its share of one.
        """
        trained = {name: tensor.detach() for name, tensor in _Trained(self, self._names).items()}
        for name, tensor in trained.items():
            if type(tensor) is not Tensor or tensor.shape != self.graph.hir.weights[name]:
                raise CheckpointError(
                    f"{name} is sharded over processes; gather the whole state dict with your trainer, "
                    "and load it into a new module that is not sharded"
                )
        return self._frozen | trained


class Projector(GraphModule):
    """A head of your own on a model's tower, or on raw patches or frames. Call it with a list of media.

    Args:
        base: A Hub id or a folder; or `raw_patches()` or `raw_frames()`.
        modality: "image", "video" or "audio".
        head: Such as `mlp(576)`, or any function of the features and a place for weights.
        train, device, dtype: As for GraphModule. By default, the head alone trains.
        revision, options: As for `load`.

    Raises:
        ConfigError: If the base takes no such media, or has no such option.

    Example:
        projector = projectors.Projector("openai/whisper-tiny", "audio", projectors.mlp(576, stack=4))
        (rows,) = projector(["clip.flac"])
        projector.save("bundle")
    """

    def __init__(
        self,
        base: Place | Config,
        modality: Modality,
        head: Head,
        *,
        train: str | Iterable[str] = f"{PREFIX}.",
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "float32",
        revision: str | None = None,
        **options: Any,
    ) -> None:
        checkpoint: Mapping[str, Tensor] = {}
        if not isinstance(base, Config):
            checkpoint = open_checkpoint(base, revision)
            base = checkpoint.config
        config = builders.with_options(base, options)
        graph = attach(config, modality, head)
        fresh = {
            name: _initial(name, shape) for name, shape in graph.hir.weights.items() if name.startswith(f"{PREFIX}.")
        }
        tower = runtime.checked([graph.hir.select(graph.hir.named(Role.FEATURES))], checkpoint)
        self.config, self.modality = config, modality
        super().__init__(graph, {**tower, **fresh}, train, device, dtype)

    def _bind(self) -> None:
        super()._bind()
        self._pipeline = Pipeline(Recipe(self.config, self.modality, hir=self.graph.hir), self._plans)

    def _modules_to_bind(self, hir: Module) -> list[Module]:
        return Recipe(self.config, self.modality, hir=hir).modules

    @untraced
    def forward(self, media: Any, sizes: SizesLike | None = None) -> Any:
        """[tokens, width] for each source in a list. With sizes, the graph's own inputs are taken instead."""
        if sizes is not None:
            return super().forward(media, sizes)

        def decode(source: object) -> Item:
            with blaming(name_of(source := source_in(source))):
                return self._pipeline.decode(source)

        rows = [
            each.tensor for each in self._pipeline.run(ahead(decode, media if isinstance(media, list) else [media]))
        ]
        return rows if isinstance(media, list) else rows[0]

    def save(self, out: Place) -> None:
        """Write a bundle that `load`, `embed` and stores take like any other model."""
        files = {**self.config.files(), GRAPH_FILE: {"modality": self.modality, **to_json(self.graph.hir)}}
        with new_bundle(out, self.weights()) as folder:
            for name, content in files.items():
                (folder / name).write_text(json.dumps(content))


def _initial(name: str, shape: tuple[int, ...]) -> Tensor:
    """Biases start at 0, norms' gains at 1, and matrices at a scale that keeps their outputs' variance."""
    if len(shape) < 2:
        return torch.full(shape, float(not name.endswith("bias")))
    return torch.randn(shape) * shape[-1] ** -0.5
