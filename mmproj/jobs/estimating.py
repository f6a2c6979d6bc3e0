"""A dry run: what a job would add to a store, from the config and the files' headers."""

import os
from collections.abc import Iterator
from contextlib import closing, nullcontext
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from mmproj import builders, runtime
from mmproj.encoding.identity import declared_settings, sizing_settings
from mmproj.encoding.loading import Model, load_config
from mmproj.encoding.recipe import Recipe
from mmproj.encoding.version1 import is_of_version_1
from mmproj.errors import MediaError, StoreError
from mmproj.jobs.bulk import in_its_dtype, inputs_of
from mmproj.jobs.data_sets import DataSet
from mmproj.jobs.inputs import Input, paged, read_now, unpacked
from mmproj.jobs.selection import Selection, checked_shard
from mmproj.jobs.tables import is_data_set
from mmproj.media.digests import digested
from mmproj.media.pieces import OUTLINERS
from mmproj.plumbing.threads import ahead
from mmproj.spec.config import Modality
from mmproj.store.index import Index
from mmproj.store.manifest import MANIFEST, Manifest, Storage
from mmproj.store.shard import Entry
from mmproj.store.survey import usable_index


class Estimate(NamedTuple):
    """What is left to encode, and how many inputs are not."""

    items: int = 0
    tokens: int = 0
    nbytes: int = 0
    unreadable: int = 0


def estimate(
    model: Model,
    inputs: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    storage: Storage = "exact",
    only: Modality | None = None,
    shard: tuple[int, int] | str = (0, 1),
    device: str = "auto",
    dtype: str = "auto",
    features: bool = False,
    **options: Any,
) -> Estimate:
    """What `embed` would encode, from the config and the files' headers. No weights are fetched.

    Args:
        model: A Hub id or a folder.
        inputs, storage, only, shard: As for `embed`.
        out: A store. What that holds already is not counted.
        device, dtype, features, options: As for `load`.

    Returns:
        The items, their tokens and their bytes, and how many inputs cannot be read.

    Raises:
        ConfigError: If the model type or an option is not supported.
        StoreError: If the store was made with other settings.
    """
    config, folder = load_config(model, **options), None if out is None else Path(out).expanduser()
    selection = Selection(builders.modalities(config), only, checked_shard(shard))
    dtype = in_its_dtype(folder, {"dtype": dtype})["dtype"] if folder else dtype
    itemsize = 1 if storage == "int8" else runtime.target_for(device, dtype, config.stored_dtype).dtype.itemsize
    recipes = {name: Recipe(config, name, features) for name in ((only,) if only else selection.modalities)}
    among_several = cache(lambda name: Recipe(builders.among_several(config, name), name, features))

    def measure(each: Input, known: Entry | None) -> Estimate:
        try:
            if (modality := selection.modality_of(each)) is None or _is_held(each, known, modality):
                return Estimate()
            recipe = recipes[modality] if each.is_alone else among_several(modality)
            tokens = len(recipe.outline(OUTLINERS[modality](each.source, recipe.geometry)))
        except MediaError:
            return Estimate(unreadable=1)
        return Estimate(1, tokens, tokens * sum(width * itemsize + 4 * (storage == "int8") for width in recipe.widths))

    def left(index: Index | None) -> Iterator[tuple[Input, Entry | None]]:
        for each in unpacked(inputs_of(DataSet(inputs) if is_data_set(inputs) else inputs, config, folder)):
            if (each.source is not None or each.failure) and selection.is_own(each):
                for part in paged(each := read_now(each)) * selection.takes_pages or [each]:
                    known = index.entry(part.key) if index else None
                    if not (known and selection.is_unchanged(part, known)):
                        yield part, known

    total = Estimate()
    with closing(_index_of(folder, recipes)) if folder and (folder / MANIFEST).exists() else nullcontext() as index:
        for one in ahead(lambda pair: measure(*pair), left(index)):
            total = Estimate(*map(sum, zip(total, one, strict=True)))
    return total


def _is_held(each: Input, known: Entry | None, modality: Modality) -> bool:
    """A file that was only touched, or media in memory, are known by their content. One that is gone stays."""
    if known is None or known.digest is None:
        return False
    is_gone = isinstance(each.source, Path) and each.stamp is None
    return is_gone or digested(each.source, modality)[0][:32] in known.digest


def _index_of(folder: Path, recipes: dict[Modality, Recipe]) -> Index:
    manifest = Manifest.read(folder)
    index, ours = usable_index(folder, manifest), declared_settings(recipes) | sizing_settings(recipes)
    held = set() if is_of_version_1(manifest.settings) else index.modalities()
    for key, value in ours.items():
        if key.partition(".")[0] in held and (theirs := manifest.settings.get(key)) != value:
            index.close()
            raise StoreError(f"{folder} holds other embeddings: {key} is {theirs!r} there and {value!r} here")
    return index
