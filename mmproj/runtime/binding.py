"""Choosing a target, transforming graphs for it, and binding them to weights."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from mmproj.errors import ConfigError
from mmproj.hir import Module, Node, ProjectionGraph, Rewritten
from mmproj.hir.node import evaluate
from mmproj.hir.passes.inputs import unfreeze
from mmproj.runtime.cpu import Cpu
from mmproj.runtime.cuda import Cuda
from mmproj.runtime.lowering import Operand
from mmproj.runtime.plan import Plan
from mmproj.runtime.target import Target
from mmproj.runtime.weights import checked, stored_dtype

Device = str | torch.device
DType = str | torch.dtype

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_TARGETS: dict[str, type[Target]] = {"cpu": Cpu, "cuda": Cuda}


def _device(device: Device) -> torch.device:
    if device == "auto":
        try:
            return _device("cuda" if torch.cuda.is_available() else "cpu")
        except ConfigError as error:
            warnings.warn(f"mmproj runs on the CPU, since {str(error).rpartition(';')[0]}", stacklevel=2)
            return _device("cpu")
    try:
        # Only a sum that comes back shows that this build of torch has kernels for the device.
        total = torch.ones(2, device=device).sum()
        if not total.is_meta and total.item() != 2:
            raise RuntimeError("it adds wrongly")
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"device {device!r} cannot be used ({cause}); pass device='auto' or 'cpu'") from error
    return total.device  # "cuda" now has its index


def target_for(device: Device, dtype: DType, stored: DType = "float32", compile: bool = False) -> Target:
    """With "auto", the dtype is the stored one where the device computes it natively, and float32 otherwise."""
    place, name = _device(device), str(dtype).removeprefix("torch.")
    kind = _TARGETS.get(place.type, Target)
    if name == "auto":
        native = DTYPES.get(str(stored).removeprefix("torch."), torch.float32)
        return kind(place, native if kind.computes(place, native) else torch.float32, compile)
    if name == "int8":
        if kind is not Cpu:
            raise ConfigError(f"dtype 'int8' needs a CPU, which {place} is not; use dtype='auto'")
        if not kind.computes(place, torch.int8):
            warnings.warn("dtype 'int8' is slower than 'auto' here: its kernels need Linux and AVX2", stacklevel=2)
        return kind(
            place, torch.bfloat16 if kind.computes(place, torch.bfloat16) else torch.float32, compile, int8=True
        )
    if name not in DTYPES:
        raise ConfigError(f"dtype {dtype!r} is not supported; choose from auto, {', '.join(DTYPES)}, int8")
    return kind(place, DTYPES[name], compile)


def transform(
    graph: ProjectionGraph, device: Device = "auto", dtype: DType = "float32", stop_after: str | None = None
) -> Rewritten:
    """The graph as a device would run it, or as it stands after a phase. It needs no weights.

    Args:
        graph: What a builder gives.
        device: Any of torch's, or "auto". Kernels are tried on it as they are chosen.
        dtype: As for `bind`, but "auto" is float32, since there are no weights to ask.
        stop_after: The last phase to apply, such as "precision". An unknown one is refused with a list of them.

    Returns:
        The rewritten module as `hir`, and as `nodes` a map from each old node to the new one that holds its value. A
        node that was fused away has no entry.

    Raises:
        ConfigError: If the device or the dtype is not supported.
        GraphError: If the device has no such phase.

    Example:
        graph = mmproj.build_audio_projection_graph(mmproj.load_config(name))
        print(mmproj.transform(graph, "cpu", "bfloat16").hir)
    """
    return target_for(device, dtype).transform(graph.hir, stop_after)


def bind(
    graph: ProjectionGraph,
    weights: Mapping[str, Tensor],
    device: Device = "auto",
    dtype: DType = "auto",
    *,
    compile: bool = False,
    outputs: Iterable[str] | None = None,
    stop_after: str | None = None,
) -> Plan:
    """Check the weights, compute all that depends on them alone, and return the graph as a callable.

    Args:
        graph: What a builder gives.
        weights: Tensors by name: an open checkpoint, or a state dict. The plan keeps copies of its own.
        device: Any of torch's. "auto" is CUDA if that can compute, and else the CPU.
        dtype: "float32", "bfloat16", "float16" or "int8", which is for CPUs and is lossy. "auto" is the weights' own
            where the device computes it natively, and else float32.
        compile: On CUDA, replay captured graphs. Elsewhere, use `torch.compile`.
        outputs: Names of the graph's outputs; by default the first. What only others need is neither read nor run.
        stop_after: The last phase of `transform` to apply.

    Returns:
        A plan, to be called with what `graph_inputs` gives. Threads may share it.

    Raises:
        CheckpointError: If a weight is missing, quantised or of the wrong shape.
        ConfigError: If the device or the dtype is not supported.
        GraphError: If there is no such output or phase.

    Example:
        checkpoint = mmproj.open_checkpoint(name)
        run = mmproj.bind(mmproj.build_audio_projection_graph(checkpoint.config), checkpoint)
        run(*mmproj.graph_inputs(checkpoint.config, "audio", "clip.wav"))
    """
    hir = graph.hir.select(list(graph.hir.outputs)[:1] if outputs is None else outputs)
    return bind_all([hir], weights, device, dtype, compile, stop_after)[0]


def bind_all(
    modules: Sequence[Module],
    weights: Mapping[str, Tensor],
    device: Device,
    dtype: DType,
    compile: bool = False,
    stop_after: str | None = None,
    trained: Mapping[str, Tensor] | None = None,
) -> list[Plan]:
    """Bind several modules at once. Nodes are interned, so what they have in common is held once.

    `trained` weights are read in every run, on the plain lowering, so that gradients reach them.
    """
    tensors = checked(modules, weights)
    target = target_for(device, dtype, stored_dtype(tensors), compile)
    if trained is not None:
        modules, target = [unfreeze(hir, trained).hir for hir in modules], Target(target.device, target.dtype)

    def read(weight: Node) -> Tensor:
        return tensors[weight.key].to("cpu", weight.dtype)

    @cache
    def initialize(operand: Operand) -> Tensor:
        (value,) = evaluate([operand.node], read)
        if operand.on_host or value.is_mkldnn:
            return value
        # A copy, since the caller's tensors, or the file that they are mapped from, may change later.
        return value.to(target.device, memory_format=torch.contiguous_format, copy=True)

    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return [Plan(target.transform(hir, stop_after).hir, target, initialize, trained) for hir in modules]
