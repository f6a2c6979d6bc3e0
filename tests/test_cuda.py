"""The CUDA target: on fake CUDA tensors everywhere, and for real where there is a GPU.

Fake tensors hold no data. They check every op's shapes, dtypes and devices, and they raise on any read-back.
"""

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import mmproj
from mmproj import builders
from mmproj.hir import ops, run_phases
from mmproj.hir.node import evaluate
from mmproj.runtime import Plan, binding, cuda
from mmproj.runtime.weights import checked
from tests.inputs import graph_inputs, sources
from tests.samples import error
from tests.tiny import CASES

GPU = torch.device("cuda", 0)
every_case = pytest.mark.parametrize(("name", "modality"), CASES)


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: "default")


class Crossings(TorchDispatchMode):
    """Records ops that bring a result from the device to the host."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if any(getattr(arg, "is_cuda", False) for arg in args) and getattr(result, "is_cpu", False):
            self.found.append(op)
        return result


def fake_plan(checkpoint, modality, dtype):
    """A plan whose device is fake, and the list of what it uploads in its runs."""
    mode, uploads = FakeTensorMode(), []

    def place(tensor):
        with mode:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=GPU)

    class Fake(cuda.Cuda):
        def upload(self, tensor):
            uploads.append(tensor)
            return place(tensor)

    target = Fake(GPU, dtype)
    hir = run_phases(builders.build_graph(checkpoint.config, modality).hir, target.phases()).hir
    tensors = checked([hir], checkpoint)

    def initialize(slot):
        (value,) = evaluate([slot.node], lambda weight: tensors[weight.args[0]].to(weight.dtype))
        return value if slot.on_host else place(value)

    return Plan(hir, target, initialize), uploads


@every_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_run_stays_on_the_device(hopper, tiny, front, name, modality, dtype):
    plan, uploads = fake_plan(mmproj.open_checkpoint(tiny(name)), modality, dtype)
    media, sizes = graph_inputs(front(name), modality)
    with Crossings() as crossings:
        result = plan(media, sizes)
    assert (result.device, result.dtype, len(result), crossings.found) == (GPU, dtype, plan.hir.tokens(sizes), [])
    with pytest.raises(DataDependentOutputException):
        result.sum().item()
    # The layout is now cached, so a second run uploads the raw media alone, as one batch.
    uploads.clear()
    plan(media, sizes)
    assert [(upload.dtype, upload.shape) for upload in uploads] == [(media.dtype, media.shape)]


@pytest.mark.parametrize(
    ("dtype", "capability", "packed"), [(torch.bfloat16, 9, 3), (torch.float32, 9, 0), (torch.float16, 7, 0)]
)
def test_packed_attention_is_used_where_it_exists(monkeypatch, tiny, dtype, capability, packed):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    graph = mmproj.build_vision_projection_graph(mmproj.load_config(tiny("qwen2_5_vl")))
    hir = run_phases(graph.hir, cuda.Cuda(GPU, dtype).phases()).hir
    assert (len(hir.find(cuda.packed_attention)), len(hir.find(ops.attention))) == (packed, 3 - packed)


def test_packed_attention_is_given_the_right_bounds(hopper, monkeypatch, tiny, front):
    """The CUDA graph runs on the CPU, with a plain loop in the place of the kernel."""

    def loop(q, k, v, bounds, key_bounds, longest, longest_key, *, scale):
        assert (
            bounds.dtype == torch.int32 and bounds[0] == 0 and bounds[-1] == len(q) and longest == bounds.diff().max()
        )
        return ops.attention.run(q, k, v, bounds.diff(), scale)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", loop)
    checkpoint, inputs = mmproj.open_checkpoint(tiny("qwen2_5_vl")), graph_inputs(front("qwen2_5_vl"), "image")
    graph = mmproj.build_vision_projection_graph(checkpoint.config)
    rewritten = mmproj.ProjectionGraph.of(run_phases(graph.hir, cuda.Cuda(GPU, torch.float16).phases()).hir)
    assert torch.equal(*(mmproj.bind(each, checkpoint, "cpu", "float16")(*inputs) for each in (graph, rewritten)))


def test_uploads_are_pinned_and_do_not_block(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: calls.append("pin") or self)
    monkeypatch.setattr(torch.Tensor, "to", lambda self, device, **how: calls.append((device, self.dtype, how)))
    cuda.Cuda(GPU, torch.bfloat16).upload(torch.zeros(3, dtype=torch.uint8))
    assert calls == ["pin", (GPU, torch.uint8, {"non_blocking": True})]


def test_cuda_is_chosen_when_present(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "empty", lambda size, device: type("Stub", (), {"device": torch.device(device)}))
    assert binding._device("auto").type == "cuda"


@pytest.mark.gpu
@every_case
@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-4), ("bfloat16", 4e-2), ("float16", 1e-2)])
def test_the_gpu_agrees_with_the_cpu(tiny, front, name, modality, dtype, bound):
    items = sources(modality)
    on_gpu = mmproj.load(tiny(name), dtype=dtype).encode(modality, items)
    for result, wanted in zip(on_gpu, front(name).encode(modality, items), strict=True):
        assert result.tensor.is_cuda
        assert max(map(error, (result.tensor, *result.deepstack), (wanted.tensor, *wanted.deepstack))) < bound


@pytest.mark.gpu
@every_case
def test_a_gpu_run_never_waits_for_the_device(tiny, front, name, modality):
    checkpoint = mmproj.open_checkpoint(tiny(name))
    run = mmproj.bind(builders.build_graph(checkpoint.config, modality), checkpoint, "cuda", "bfloat16")
    first, second = (graph_inputs(front(name), modality, scale) for scale in (1, 2))
    run(*first)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = run(*second)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "modality"), [("qwen2_5_vl", "image"), ("whisper", "audio"), ("gemma4", "audio")])
def test_the_compiled_gpu_path_agrees(tiny, front, name, modality):
    compiled = mmproj.load(tiny(name), dtype="bfloat16", compile=True)
    items = sources(modality) + sources(modality, 2)
    results = [compiled.encode(modality, item) for item in items]
    for result, wanted in zip(results, front(name).encode(modality, items), strict=True):
        assert error(result.tensor, wanted.tensor) < 4e-2
