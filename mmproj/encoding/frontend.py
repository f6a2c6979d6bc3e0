"""A loaded front end: the place where a checkpoint, its graphs, the runtime, media and prompts meet."""

import json
import traceback
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import torch

from mmproj import builders, runtime
from mmproj.checkpoint import Checkpoint
from mmproj.encoding.batcher import Batcher, Task
from mmproj.encoding.cache import Cache
from mmproj.encoding.calls import EncodingCalls, Request
from mmproj.encoding.identity import sizing_settings
from mmproj.encoding.pipeline import Pipeline, check_finite
from mmproj.encoding.recipe import Recipe
from mmproj.encoding.stream import AudioStream
from mmproj.encoding.version1 import Version1
from mmproj.errors import MediaError, NonFiniteError
from mmproj.hir.passes.pulsing import pulse
from mmproj.media.cells import source_in
from mmproj.media.digests import digested
from mmproj.plumbing.threads import ahead
from mmproj.prompt import Prompter
from mmproj.prompt.towers import TowerSample
from mmproj.spec.config import Config, Modality


class Bound(NamedTuple):
    """What comes of reading a model's weights."""

    pipelines: Mapping[Modality, Pipeline]
    tower: TowerSample


class FrontEnd(EncodingCalls):
    """Turns media into an LM's embeddings, and messages into its prompts. `load` makes one; threads may share it.

    Attributes:
        modalities: Those that the model takes.
        device: Where it computes, and where its embeddings lie.
        dtype: That of its embeddings.
        fingerprint: A digest of its weights' values and of the settings that its graphs depend on.
        settings: All that an embedding depends on, besides its media and the weights.

    Example:
        front = mmproj.load("HuggingFaceTB/SmolVLM-256M-Instruct")
        photo = front.encode_image("photo.jpg")
        prompt = front.prepare([{"role": "user", "content": [photo, "What is this?"]}])
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Config,
        bound: Bound,
        bind: Callable[[torch.device, str | torch.dtype], Bound],
        cache: Cache | None,
    ) -> None:
        pipelines, tower = bound
        first = next(iter(pipelines.values()))
        dialect = None if first.recipe.features else builders.dialect_of(config)
        self.version1 = Version1(checkpoint, config, first.recipe.features)
        super().__init__(checkpoint, config, tuple(pipelines), first.fingerprint, self.version1.made, dialect, tower)
        self._pipelines, self._cache = pipelines, cache
        self.device: torch.device = first.plan.target.device
        self.dtype: torch.dtype = first.plan.target.dtype
        self.settings: dict[str, Any] = dict(first.settings)
        self._bind_again = partial(bind, self.device, "int8" if first.plan.target.int8 else self.dtype)

    @cached_property
    def _pipelines(self) -> Mapping[Modality, Pipeline]:
        """A pickle holds no weights. They are read again when the first item needs them."""
        return self._bind_again().pipelines

    def _for_workers(self) -> Prompter:
        """Each worker would load a tower of its own, and on a GPU at that."""
        model = self.checkpoint, self.config, self.modalities, self.fingerprint
        return Prompter(*model, self._made_earlier, self._dialect, self.tower)

    def stream_audio(self, rate: int) -> AudioStream:
        """A stream for one clip whose chunks come at this sample rate.

        Raises:
            GraphError: If the model's tower needs a whole clip.
            MediaError: If the rate is not one that can be resampled.
        """
        return AudioStream.start(self._pulsed, rate, self.pipeline("audio").geometry.rate)

    @cached_property
    def _pulsed(self) -> runtime.Plan:
        plan = self.pipeline("audio").plan
        return plan.derived(pulse(plan.hir))

    def pipeline(self, modality: Modality, is_alone: bool = True) -> Pipeline:
        """The geometry and plans for an item, alone in its prompt or not. Raises ConfigError if there are none."""
        builders.encoder_for(self.config, modality)
        return (self._pipelines if is_alone else self._among_several)[modality]

    @cached_property
    def _among_several(self) -> dict[Modality, Pipeline]:
        """The same plans, for items that share a prompt, which some models cut differently."""
        pipelines = dict(self._pipelines)
        for modality, alone in self._pipelines.items():
            if (config := builders.among_several(self.config, modality)) is not self.config:
                recipe = Recipe(config, modality)
                settings = self.settings | sizing_settings({modality: recipe})
                pipelines[modality] = Pipeline(recipe, alone.plans, self.fingerprint, settings)
        return pipelines

    def _recipe(self, modality: Modality, is_alone: bool) -> Recipe:
        return self.pipeline(modality, is_alone).recipe

    def _results(self, requests: Sequence[Request], return_exceptions: bool = False) -> list[Any]:
        def fail(task: Work, error: Exception) -> None:
            if isinstance(error, MediaError):
                cause, error = error, MediaError(f"{task.request.name}: {error}")
                error.__cause__ = cause.__cause__
            if not return_exceptions:
                raise error
            # Its frames would keep the item's pixels alive for as long as the caller keeps the list.
            for each in filter(None, (error, error.__cause__)):
                traceback.clear_frames(each.__traceback__)
            task.embedding, task.error = None, error

        def decoded(task: Work) -> Work:
            try:
                task.decode()
            except Exception as error:
                fail(task, error)
            return task

        tasks = [Work(self, request) for request in requests]
        ready = (ahead if len(tasks) > 1 else map)(decoded, tasks)
        fresh = []
        for task in chain.from_iterable(Batcher().run(each for each in ready if each.item)):
            if task.error is None:
                fresh.append(task)
            else:
                fail(task, task.error)
        for task in fresh:  # only now, since it waits for the device
            try:
                task.finish()
            except NonFiniteError as error:
                fail(task, error)
        return [task.error or task.embedding for task in tasks]

    def __repr__(self) -> str:
        modalities = ", ".join(self.modalities)
        return f"<FrontEnd {self.config.model_type} for {modalities}: {self.settings['dtype']} on {self.device}>"


class Work(Task):
    """A request on its way through a front end: `decode`, then a batcher if that left an item, then `finish`."""

    pipeline: Pipeline

    def __init__(self, front: FrontEnd, request: Request) -> None:
        super().__init__(pipeline=front.pipeline(request.modality, request.is_alone))
        self.request, self._front, self._cache = request, front, front._cache
        self._key: Hashable = None

    def decode(self) -> None:
        """Unless the cache has its embedding."""
        source, modality, front = source_in(self.request.source), self.request.modality, self._front
        if self._cache is not None:
            digest, source = digested(source, modality)
            self._key = digest, modality, front.fingerprint, json.dumps(self.pipeline.settings), front.device
            self.embedding = self._cache.get(self._key)
        if self.embedding is None:
            self.item = self.pipeline.decode(source)

    def finish(self) -> None:
        """This waits for the device."""
        assert self.embedding is not None
        check_finite(self.embedding.levels, self.request.name)
        if self._cache is not None:
            self._cache.put(self._key, self.embedding)
