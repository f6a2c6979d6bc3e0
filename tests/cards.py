"""python -m tests.cards CARD DTYPE MODEL...: compiles these models' Triton kernels for a card, and needs no GPU.

It prints, as JSON, the shared memory that each kernel takes, and the cause of each failure. The interpreter, which the
other tests turn on for their whole process, accepts code that the compiler does not.
"""

import json
import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

import mmproj
from mmproj.builders import modules_of
from mmproj.runtime import cuda
from tests.manifests import MANIFESTS, write_configs

# From the CUDA C++ Programming Guide: the compute capability, and the KB of shared memory that one block may take.
CARDS = {
    "T4": (75, 64),
    "A100": (80, 163),
    "RTX 3090": (86, 99),
    "H100": (90, 227),
    "B200": (100, 227),
    "RTX 5090": (120, 99),
}


class Pretend(cuda.Cuda):
    """The CUDA target, on tensors that stay on the CPU."""

    selected, queue = (lambda self: nullcontext()), (lambda self: None)

    def upload(self, tensor):
        return tensor.contiguous()


def compile_for(card, dtype, *models):
    import triton
    from triton.backends.compiler import GPUTarget

    capability, shared = CARDS[card][0], {}

    def compile_alone(function, *args, **options):
        kernel = function.warmup(*args, grid=None, **options)
        shared[kernel.name] = max(shared.get(kernel.name, 0), kernel.metadata.shared)

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    target = Pretend(torch.device("cpu"), getattr(torch, dtype), compile=True)
    with (
        mock.patch.object(triton.JITFunction, "__getitem__", lambda self, grid: partial(compile_alone, self)),
        mock.patch.object(torch.cuda, "get_device_capability", lambda device: divmod(capability, 10)),
    ):
        _ = target.resizer
        for model in models:
            with tempfile.TemporaryDirectory() as folder:
                for hir in modules_of(mmproj.load_config(write_configs(MANIFESTS[model], Path(folder)))):
                    target.rehearse(hir)
    # No kernel ran, so each one's result is off.
    failures = {name: flaw for name, flaw in mmproj.runtime.flaws(target.device).items() if "is off by" not in flaw}
    return {"shared": shared, "failures": failures}


if __name__ == "__main__":
    print(json.dumps(compile_for(*sys.argv[1:])))
