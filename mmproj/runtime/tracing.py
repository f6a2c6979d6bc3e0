"""Keeping a caller's `torch.compile` out of code that it cannot speed up."""

import sys
from collections.abc import Callable
from functools import wraps

import torch


def untraced[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """As `torch.compiler.disable`, which would import the compiler. That takes longer than a first embedding.

    The compiler would spend many seconds on decoders and on kernels' raw addresses, and again for each new size.
    """

    @wraps(function)
    def call(*args: P.args, **keywords: P.kwargs) -> R:
        run = torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function
        result: R = run(*args, **keywords)
        return result

    return call
