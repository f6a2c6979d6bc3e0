"""Graphs as torch modules whose chosen weights train."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mmproj import builders, runtime
from mmproj.builders.heads import PREFIX, Head, attach
from mmproj.bundles import Place, new_bundle
from mmproj.checkpoint import open_checkpoint
from mmproj.config import GRAPH_FILE, Config, Modality
from mmproj.errors import ConfigError
from mmproj.hir import Module, ProjectionGraph, SizesLike
from mmproj.hir.serial import to_json
from mmproj.media.source import blaming, name_of
from mmproj.pipeline import Item, Pipeline, modules_for
from mmproj.threads import ahead


class GraphModule(nn.Module):
    """A graph whose weights with the given prefixes are float32 parameters. It runs on the plain lowering.

    The rest stay frozen on the device that is chosen here. `dtype` is that of the matrix products.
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
        modules, place = self._modules_to_bind(graph.hir), runtime.target_for(device, dtype).device
        self._stored = runtime.checked(modules, weights)
        self._trained = {
            name: nn.Parameter(tensor.to(place, torch.float32, copy=True))
            for name, tensor in self._stored.items()
            if name.startswith(prefixes)
        }
        for name, parameter in self._trained.items():
            self.register_parameter(name.replace(".", "/"), parameter)
        self._plans = runtime.bind_all(modules, self._stored, device, dtype, trained=self._trained)

    def _modules_to_bind(self, hir: Module) -> list[Module]:
        return [hir.select(list(hir.outputs)[:1])]

    def forward(self, media: Any, sizes: SizesLike | None = None) -> Any:
        return self._plans[0](media, sizes)

    def weights(self) -> dict[str, Tensor]:
        """All of them by their names in the graph, as they now are: what `bind` takes."""
        return {**self._stored, **{name: parameter.detach() for name, parameter in self._trained.items()}}


class Projector(GraphModule):
    """A head of your own on a model's tower, or on raw patches or frames. Call it with a list of media.

    `base` is a model, or a config that needs no weights. Other keywords are the model's preprocessing options.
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
        tower = runtime.checked([graph.hir.select(["features"])], checkpoint)
        super().__init__(graph, {**tower, **fresh}, train, device, dtype)
        self.config, self.modality = config, modality
        self._pipeline = Pipeline(modality, builders.encoder_for(config, modality).geometry(config), "", *self._plans)

    def _modules_to_bind(self, hir: Module) -> list[Module]:
        return modules_for(hir, features=False)

    def forward(self, media: Any, sizes: SizesLike | None = None) -> Any:
        """[tokens, width] for each source in a list. With sizes, the graph's own inputs are taken instead."""
        if sizes is not None:
            return super().forward(media, sizes)

        def decode(source: object) -> Item:
            with blaming(name_of(source)):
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
