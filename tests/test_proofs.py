"""Kernels and devices prove themselves before they are used."""

import pytest
import torch

import mmproj
from mmproj import cli, runtime
from mmproj.hir.node import OPS
from mmproj.runtime import proofs
from mmproj.runtime.cpu import kernels, onednn, trials
from mmproj.runtime.cpu.fused import attention, products, rows
from mmproj.runtime.cpu.fused.trials import TRIALS as FUSED_TRIALS
from mmproj.runtime.cpu.jit import instructions
from mmproj.runtime.cuda.kernels import TRIALS as CUDA_TRIALS
from tests.inputs import sources
from tests.samples import error

CPU = torch.device("cpu")
needs_onednn = pytest.mark.skipif(not onednn.available(), reason="there is no oneDNN")
needs_kernels = pytest.mark.skipif(not instructions.chosen(), reason="there are no fused kernels here")


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.setattr(proofs, "_flaws", {})


@pytest.fixture
def unfused(monkeypatch):
    """As on a platform that has oneDNN, and none of our own kernels."""
    monkeypatch.setattr(instructions, "chosen", lambda: None)


def missing(*args):
    raise AttributeError("'_OpNamespace' object has no such op")


def test_every_kernel_has_a_trial():
    assert {op for op in OPS.values() if op.kernel} == {*trials.TRIALS, *FUSED_TRIALS, *CUDA_TRIALS}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_no_kernel_fails_here(tiny, untried, dtype):
    for name in ("gemma4", "qwen2_5_vl", "qwen3_asr", "whisper"):
        mmproj.load(tiny(name), device="cpu", dtype=dtype)
    assert runtime.flaws(CPU) == {}


@needs_onednn
@pytest.mark.parametrize("function", ["packed", "product", "product_with", "strided_conv"])
@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_a_kernel_that_is_missing_or_wrong_gives_way(tiny, untried, unfused, monkeypatch, function, fault):
    clips, real = sources("audio"), getattr(onednn, function)
    wanted = mmproj.load(tiny("qwen3_asr"), device="cpu").encode_audio(clips)
    monkeypatch.setattr(proofs, "_flaws", {})
    monkeypatch.setattr(onednn, function, missing if fault == "missing" else lambda x, *args: real(x * 1.1, *args))
    results = mmproj.load(tiny("qwen3_asr"), device="cpu").encode_audio(clips)
    assert max(error(a.tensor, b.tensor) for a, b in zip(results, wanted, strict=True)) < 1e-4
    assert runtime.flaws(CPU)
    assert all(("no such op" if fault == "missing" else "off by") in flaw for flaw in runtime.flaws(CPU).values())


@needs_onednn
def test_inspect_names_a_kernel_that_gave_way(tiny, untried, unfused, monkeypatch, capsys):
    monkeypatch.setattr(onednn, "product_with", missing)
    assert cli.main(["inspect", str(tiny("whisper")), "--device", "cpu"]) == 0
    assert "in the place of the kernel linear_with(float32, add): AttributeError" in capsys.readouterr().out
    assert mmproj.load(tiny("whisper"), device="cpu").pipeline("audio").plan.hir.find(kernels.fused_linear)


@needs_kernels
@pytest.mark.parametrize("module", [attention, products, rows])
@pytest.mark.parametrize("fault", ["missing", "wrong"])
@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-4), ("int8", 4e-2)])
def test_a_fused_kernel_that_is_missing_or_wrong_gives_way(tiny, front, monkeypatch, module, fault, dtype, bound):
    pictures, real = sources("image"), module.launch
    wanted = front("qwen2_5_vl").encode_image(pictures)
    monkeypatch.setattr(proofs, "_flaws", {})
    monkeypatch.setattr(module, "launch", missing if fault == "missing" else lambda *args: real(*args).flip(0))
    results = mmproj.load(tiny("qwen2_5_vl"), device="cpu", dtype=dtype).encode_image(pictures)
    assert max(error(a.tensor, b.tensor) for a, b in zip(results, wanted, strict=True)) < bound
    assert runtime.flaws(CPU)
    assert all(("no such op" if fault == "missing" else "off by") in flaw for flaw in runtime.flaws(CPU).values())


def test_int8_without_its_kernels_is_right_and_warns(tiny, front, monkeypatch):
    wanted = front("qwen2_vl").encode_image(picture := sources("image")[0]).tensor
    monkeypatch.setattr(instructions, "chosen", lambda: None)
    with pytest.warns(UserWarning, match="'int8' is slower than 'auto' here"):
        plain = mmproj.load(tiny("qwen2_vl"), device="cpu", dtype="int8")
    assert error(plain.encode_image(picture).tensor, wanted) < 4e-2


def test_trials_leave_the_callers_random_numbers_alone(tiny, untried):
    folder, state = tiny("whisper"), torch.get_rng_state()
    mmproj.load(folder, device="cpu")
    assert torch.equal(torch.get_rng_state(), state)


@pytest.fixture
def gpu(monkeypatch):
    """Pretends that there is one, and takes the function that makes a tensor on it."""
    real = torch.ones

    def pretend(ones):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch, "ones", lambda size, device: ones(size) if device == "cuda" else real(size))

    return pretend


def test_auto_takes_a_gpu_that_computes(gpu):
    gpu(lambda size: torch.empty(size, device="meta"))
    assert runtime.target_for("auto", "float32").device.type == "meta"


def test_auto_passes_over_a_gpu_that_torch_has_no_kernels_for(gpu):
    def ones(size):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    gpu(ones)
    with pytest.warns(UserWarning, match="runs on the CPU, since device 'cuda' cannot be used .*no kernel image"):
        assert runtime.target_for("auto", "float32").device == CPU
    with pytest.raises(mmproj.ConfigError, match="no kernel image"):
        runtime.target_for("cuda", "float32")
