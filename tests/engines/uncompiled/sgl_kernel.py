"""In the place of SGLang's compiled package. Its names can be imported, and calling one is an error."""

import torch

__path__ = []


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)

    def refuse(*args, **named):
        raise NotImplementedError(f"{name} is one of SGLang's compiled kernels")

    return refuse


class _Ops(type(torch.ops.sgl_kernel)):
    """SGLang looks its CPU ops up as it is imported."""

    def __getattr__(self, name):
        return __getattr__(name) if name.endswith("_cpu") else super().__getattr__(name)


torch.ops.sgl_kernel = _Ops("sgl_kernel")
