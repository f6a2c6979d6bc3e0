"""A transformers model without its tower, and getting that back."""

import copy
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mmproj.errors import CheckpointError, PromptError
from mmproj.prompt.towers import Dropped, input_device

_LM_PARTS = ("language_model", "text_model", "decoder", "lm_head", "score")
_BY_LAYER = ("mlp_layer_types", "indexer_types")


def drop_tower[ModelT: nn.Module](model: ModelT) -> ModelT:
    """Free the towers and projectors of a transformers model, in place.

    Its `save_pretrained` still writes a whole checkpoint: it reads the tower again from where the model was loaded,
    or else from where it was last saved.

    Args:
        model: As `from_pretrained` gives it, before any wrapping. It is returned.

    Raises:
        PromptError: If it has no tower beside an LM.

    Example:
        lm = mmproj.drop_tower(AutoModelForImageTextToText.from_pretrained(name))
    """
    base: Any = model.base_model
    if getattr(base.config, "is_encoder_decoder", False):
        raise PromptError(f"{type(model).__name__} cannot generate without its encoder; keep it, and use for_decoder")
    children = dict(base.named_children())
    if not (towers := children.keys() - {"language_model", "text_model"}) < children.keys():
        raise PromptError(
            f"{type(model).__name__} is no multimodal transformers model; drop the tower before wrapping it"
        )
    for name in towers - _dropped(model).keys():
        setattr(base, name, Dropped(children[name], input_device(base)))
    for parameter in base.parameters(recurse=False):  # such as a learned separator: DDP would wait for its gradient
        parameter.requires_grad_(False)
    vars(model)["save_pretrained"] = partial(_save_whole, model, [])
    return model


def restore_tower[ModelT: nn.Module](lm: ModelT, model: str | os.PathLike[str], revision: str | None = None) -> ModelT:
    """Undo `drop_tower`, in place.

    Args:
        lm: The model without its tower. It is returned.
        model: A folder or a Hub id that holds that tower.
        revision: A branch, tag or commit on the Hub.

    Raises:
        CheckpointError: If that cannot be read, or holds other weights than were dropped.
    """
    towers = _towers_for(lm, model, revision)
    _list_as_unquantised(lm, towers)
    for name, tower in towers.items():
        setattr(lm.base_model, name, tower.to(input_device(lm)))
        for parameter in lm.base_model.parameters(recurse=False):  # type: ignore[union-attr]
            parameter.requires_grad_(True)
    vars(lm).pop("save_pretrained", None)
    return lm


def _dropped(lm: Any) -> dict[str, Dropped]:
    return {name: child for name, child in lm.base_model.named_children() if isinstance(child, Dropped)}


def _path(lm: Any, tower: str) -> str:
    """The tower's name within the whole model."""
    return tower if lm.base_model is lm else f"{lm.base_model_prefix}.{tower}"


def _towers_for(lm: Any, model: str | os.PathLike[str], revision: str | None) -> dict[str, nn.Module]:
    kind = next(each for each in type(lm).__mro__ if each.__module__.startswith("transformers."))  # FSDP subclasses it
    try:
        towers = dict(load_tower(model, lm.dtype, revision, kind).named_children())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"the dropped tower cannot be read from {str(model)!r}. {_RESTORE}") from error
    if not all(name in towers and dropped.was(towers[name]) for name, dropped in _dropped(lm).items()):
        raise CheckpointError(f"{model} does not hold the tower that was dropped. {_RESTORE}")
    return {name: copy.deepcopy(towers[name]) for name in _dropped(lm)}  # or they would be views of its file


def _list_as_unquantised(lm: Any, towers: Iterable[str]) -> None:
    """A tower comes back in floats. Unless a quantised model's config says so, what it saves does not load."""
    settings = copy.copy(getattr(lm.config, "quantization_config", None))
    for field in filter(partial(hasattr, settings), ("llm_int8_skip_modules", "modules_to_not_convert")):
        spared = getattr(settings, field) or lm.hf_quantizer.modules_to_not_convert or ()
        setattr(settings, field, sorted({*spared, *(_path(lm, name) for name in towers)}))
        lm.config.quantization_config = settings


_RESTORE = "Call mmproj.restore_tower(lm, MODEL) with the checkpoint that it came from, and then save"


def _save_whole(
    lm: Any, last_saved: list[Path], save_directory: str | os.PathLike[str], *args: Any, **named: Any
) -> None:
    try:
        towers = _towers_for(lm, lm.name_or_path, getattr(lm.config, "_commit_hash", None))
    except CheckpointError:  # a trainer that keeps only its latest checkpoints may have deleted that one
        if not last_saved:
            raise
        towers = _towers_for(lm, last_saved[0], None)
    _list_as_unquantised(lm, towers)
    stand_ins = _dropped(lm)
    try:
        for name, tower in towers.items():
            setattr(lm.base_model, name, tower)
            if named.get("state_dict"):  # a sharded trainer gathers its own
                named["state_dict"] = {**named["state_dict"], **tower.state_dict(prefix=f"{_path(lm, name)}.")}
        type(lm).save_pretrained(lm, save_directory, *args, **named)
        last_saved[:] = [Path(save_directory).absolute()]
    finally:
        for name, stand_in in stand_ins.items():
            setattr(lm.base_model, name, stand_in)


def load_tower(model: str | os.PathLike[str], dtype: torch.dtype, revision: str | None, kind: Any) -> Any:
    """The base model of a transformers class, with its real towers and projectors, around an LM of one thin layer."""
    import transformers

    reader = getattr(kind, "config_class", transformers.AutoConfig)
    config = _without_lm(reader.from_pretrained(model, revision=revision, trust_remote_code=False))
    vars(config).pop("quantization_config", None)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list all of the LM's tensors as not fitting
    try:
        how = {"ignore_mismatched_sizes": True, "output_loading_info": True, "use_safetensors": True}
        with torch.random.fork_rng(devices=[]), _in_this_process_alone():  # the thin layer is drawn at random
            loaded, report = kind.from_pretrained(model, config=config, dtype=dtype, revision=revision, **how)
    finally:
        transformers.logging.set_verbosity(verbosity)
    random = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if random := [key for key in random if key.removeprefix("model.").partition(".")[0] not in _LM_PARTS]:
        raise CheckpointError(f"transformers cannot load {min(random)} from {model}")
    return loaded.base_model


@contextmanager
def _in_this_process_alone() -> Iterator[None]:
    """Under DeepSpeed's ZeRO-3, transformers shards every model that it loads, and so waits for all the other ranks."""
    from transformers.integrations import deepspeed

    sharding, deepspeed._hf_deepspeed_config_weak_ref = deepspeed._hf_deepspeed_config_weak_ref, None
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = sharding


def _without_lm(config: Any) -> Any:
    """Shrink a config's LM to one thin layer, so that the model takes little more memory than its front end."""
    if config.is_encoder_decoder:
        return config
    text = config.get_text_config()
    smaller: dict[str, Any] = {
        "num_hidden_layers": 1,
        "vocab_size": 8,
        "vocab_size_per_layer_input": 8,
        "intermediate_size": 8,
    }
    smaller |= {"moe_intermediate_size": 8, "num_kv_shared_layers": 0, "pad_token_id": 0}
    smaller |= {"layer_types": ["full_attention"], "ple_layer_ids": []}
    settings = text.to_dict()
    settings |= {key: value for key, value in smaller.items() if settings.get(key) is not None}
    settings |= {key: settings[key][:1] for key in _BY_LAYER if settings.get(key)}
    settings.pop("per_layer_config", None)
    config.text_config = type(text).from_dict(settings)
    return config
