"""A stand-in for a tensor. Given to an op's own torch function, it writes down the ONNX operators that do the same."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partialmethod
from itertools import accumulate, pairwise
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype, to_torch_dtype
from torch import Tensor
from torch.utils._pytree import tree_leaves

from mmproj.export.draft import Draft

MOST_QUERIES = 512
"""In one block of attention."""

_END = 2**31 - 1
"""Past the end of any axis, even for an engine that counts in 32 bits."""


def _operator(name: str, reflected: bool = False) -> Callable[..., Wire]:
    def method(x: Wire, *others: Any, inplace: bool = False) -> Wire:
        return x.apply(name, *others, x) if reflected else x.apply(name, x, *others)

    return method


class Wire:
    """A value of a draft. Each method has the name, the arguments and the meaning of a function of torch's."""

    device = torch.device("cpu")

    def __init__(self, draft: Draft, value: ir.Value) -> None:
        self.draft, self.value = draft, value

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """torch calls this in the place of any function that is given a wire."""
        wire = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Wire))
        args = (wire.held(arg) if isinstance(arg, Tensor) else arg for arg in args)
        return getattr(cls, function.__name__)(*args, **kwargs or {})

    def held(self, tensor: Tensor) -> Wire:
        """A constant of the same draft."""
        return Wire(self.draft, self.draft.constant(tensor))

    def apply(self, operator: str, *inputs: Any, **attributes: Any) -> Wire:
        """One ONNX operator. Among its inputs, a number takes this wire's dtype, and a list becomes int64."""

        def value_of(given: Any) -> ir.Value | None:
            if given is None or isinstance(given, Wire):
                return None if given is None else given.value
            dtype = torch.int64 if isinstance(given, list) else self.dtype
            if isinstance(given, float) and not dtype.is_floating_point:
                raise TypeError("it mixes whole numbers with a float")
            return self.draft.constant(torch.tensor(given, dtype=dtype, device="cpu"))

        wires = (self.held(each) if isinstance(each, Tensor) else each for each in inputs)
        return Wire(self.draft, self.draft.add(operator, list(map(value_of, wires)), **attributes))

    # What it is

    @property
    def dtype(self) -> torch.dtype:
        assert self.value.dtype is not None
        return to_torch_dtype(self.value.dtype)

    @property
    def extents(self) -> list[int]:
        """The shape, with -1 for an axis whose length is free."""
        assert self.value.shape is not None
        return [extent if isinstance(extent, int) else -1 for extent in self.value.shape]

    @property
    def shape(self) -> tuple[Any, ...]:
        """The length of a free axis is a wire."""
        return tuple(self.apply("Shape", self)[axis] if n < 0 else n for axis, n in enumerate(self.extents))

    @property
    def ndim(self) -> int:
        return len(self.extents)

    def __len__(self) -> int:
        if self.extents[0] < 0:
            raise TypeError("it needs the count of rows as a number, and that is free")
        return self.extents[0]

    def __iter__(self) -> Iterator[Wire]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        raise TypeError("it branches on a value")

    # Single elements

    abs, ceil, cos, erf, exp, floor = map(_operator, ["Abs", "Ceil", "Cos", "Erf", "Exp", "Floor"])
    log, relu, sigmoid, sin = map(_operator, ["Log", "Relu", "Sigmoid", "Sin"])
    softplus, sqrt, tanh, maximum, minimum = map(_operator, ["Softplus", "Sqrt", "Tanh", "Max", "Min"])
    __add__, __sub__, __mul__ = add, sub, mul = tuple(map(_operator, ["Add", "Sub", "Mul"]))
    __radd__, __rsub__, __rmul__ = (_operator(name, reflected=True) for name in ["Add", "Sub", "Mul"])
    __lt__, __le__, __gt__, __ge__ = map(_operator, ["Less", "LessOrEqual", "Greater", "GreaterOrEqual"])
    __neg__, __pow__, __and__, __or__, __matmul__ = map(_operator, ["Neg", "Pow", "And", "Or", "MatMul"])

    def __eq__(self, other: object) -> Any:
        return self.apply("Equal", self, other)

    def __truediv__(self, other: Any) -> Wire:
        x = self if self.dtype.is_floating_point else self.float()
        return x.apply("Div", x, other.to(x.dtype) if isinstance(other, Wire) else other)

    def __rtruediv__(self, other: Any) -> Wire:
        x = self if self.dtype.is_floating_point else self.float()
        return x.apply("Div", other, x)

    def __mod__(self, other: Any) -> Wire:
        return self - self // other * other

    def __floordiv__(self, other: Any) -> Wire:
        """ONNX divides whole numbers towards zero, and OpenVINO in float32. So what a first try leaves is mended."""
        if self.dtype.is_floating_point:
            return (self / other).floor()
        rough = self.apply("Div", self, other)
        left = self - rough * other
        return rough + self.apply("Div", left - self.apply("Mod", left, other), other)

    def log10(self) -> Wire:
        return self.log() / math.log(10)

    def gelu(self, approximate: str = "none") -> Wire:
        return self.apply("Gelu", self, approximate=approximate)

    def silu(self, inplace: bool = False) -> Wire:
        return self * self.sigmoid()

    def addcmul(self, a: Wire, b: Wire) -> Wire:
        return self + a * b

    def clamp(self, min: Any = None, max: Any = None) -> Wire:
        if not any(isinstance(bound, Wire) and bound.ndim for bound in (min, max)):
            return self.apply("Clip", self, min, max)
        raised = self if min is None else self.maximum(min)
        return raised if max is None else raised.minimum(max)

    def where(condition: Wire, a: Any, b: Any) -> Wire:
        """As `torch.where`, whose condition comes first."""
        return (a if isinstance(a, Wire) else b).apply("Where", condition, a, b)

    def masked_fill(self, mask: Wire, value: float) -> Wire:
        return Wire.where(mask, value, self)

    def to(self, dtype: torch.dtype) -> Wire:
        return self if dtype == self.dtype else self.apply("Cast", self, to=from_torch_dtype(dtype))

    # New values

    def new_full(self, shape: Sequence[Any], value: float) -> Wire:
        if not any(isinstance(each, Wire) for each in shape):
            return self.apply("Expand", value, list(shape))
        extents = [each[None] if isinstance(each, Wire) else [each] for each in shape]
        return self.apply("Expand", value, self.apply("Concat", *extents, axis=0))

    def ones_like(self) -> Wire:
        return self.new_full(self.shape, 1)

    def arange(count: Wire, device: Any = None) -> Wire:
        return count.apply("Range", 0, count, 1)

    # Shapes

    def reshape(self, *shape: Any) -> Wire:
        extents = shape[0] if isinstance(shape[0], Sequence) else shape
        return self.apply("Reshape", self, [-1 if isinstance(each, Wire) else each for each in extents])

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Wire:
        extents, stop = self.extents, end_dim % self.ndim + 1
        return self.reshape(*extents[:start_dim], max(math.prod(extents[start_dim:stop]), -1), *extents[stop:])

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Wire:
        extents, dim = self.extents, dim % self.ndim
        sizes = [extents[dim] // -math.prod(sizes) if n == -1 and extents[dim] >= 0 else n for n in sizes]
        return self.reshape(*extents[:dim], *sizes, *extents[dim + 1 :])

    def permute(self, axes: Sequence[int]) -> Wire:
        return self.apply("Transpose", self, perm=tuple(axes))

    def transpose(self, dim0: int, dim1: int) -> Wire:
        axes = list(range(self.ndim))
        axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
        return self.permute(axes)

    def unsqueeze(self, dim: int) -> Wire:
        return self.apply("Unsqueeze", self, [dim])

    def narrow(self, dim: int, start: int, length: int) -> Wire:
        return self.apply("Slice", self, [start], [start + length], [dim])

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> list[Wire]:
        sizes = [sizes] * -(-self.extents[dim] // sizes) if isinstance(sizes, int) else sizes
        return [self.narrow(dim, start, stop - start) for start, stop in pairwise(accumulate(sizes, initial=0))]

    @staticmethod
    def cat(parts: Sequence[Wire], dim: int = 0) -> Wire:
        return parts[0].apply("Concat", *parts, axis=dim)

    @staticmethod
    def stack(parts: Sequence[Wire], dim: int = 0) -> Wire:
        return Wire.cat([part.unsqueeze(dim) for part in parts], dim)

    def pad(self, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Wire:
        """torch lists both ends of each axis from the last. ONNX lists all the starts, and then all the ends."""
        pad = [*pad, *[0] * (2 * self.ndim - len(pad))]
        return self.apply("Pad", self, [*pad[-2::-2], *pad[::-2]], value, mode=mode)

    # Lookups

    def __getitem__(self, index: Any) -> Wire:
        x, axis, parts = self, 0, index if isinstance(index, tuple) else (index,)
        if sum(isinstance(part, Wire | Tensor) for part in parts) > 1:
            raise TypeError("it indexes by several tensors at once")
        for number, part in enumerate(parts):
            if part is Ellipsis:
                axis = x.ndim - sum(later is not None for later in parts[number + 1 :])
            elif part is None:
                x, axis = x.unsqueeze(axis), axis + 1
            elif isinstance(part, slice):
                bounds = [part.start or 0], [_END if part.stop is None else part.stop], [axis], [part.step or 1]
                x, axis = x if part == slice(None) else x.apply("Slice", x, *bounds), axis + 1
            else:
                places = torch.tensor(part, device="cpu") if isinstance(part, int) else part
                x, axis = x.apply("Gather", x, places, axis=axis), axis + places.ndim
        return x

    def scatter_reduce(self, dim: int, index: Wire, src: Wire, reduce: str) -> Wire:
        reduction = {"sum": "add", "amax": "max", "amin": "min"}[reduce]
        return self.apply("ScatterElements", self, index, src, axis=dim, reduction=reduction)

    def repeat_interleave(self, repeats: Wire, dim: int) -> Wire:
        """A mark goes where each run ends. Then the marks up to a place count the runs before it."""
        marks = repeats.new_full([repeats.sum() + 1], 0)
        marks = marks.scatter_reduce(0, repeats.cumsum(0), repeats.ones_like(), "sum")
        return self.apply("Gather", self, marks.cumsum(0)[:-1], axis=dim)

    def argsort(self, stable: bool) -> Wire:
        """TopK keeps equal values in their order."""
        return self.apply("TopK", self, self.apply("Shape", self), outputs=2, taken=1, largest=0)

    # Along an axis

    def _reduce(self, operator: str, dim: int | None = None, keepdim: bool = False) -> Wire:
        axes = list(range(self.ndim)) if dim is None else [dim % self.ndim]
        return self.apply(operator, self, axes, keepdims=int(keepdim))

    def sum(self, dim: int | None = None, keepdim: bool = False) -> Wire:
        """A total of lengths is their last running sum, since OpenVINO reduces whole numbers in float32."""
        if self.dtype == torch.int64 and self.ndim == 1 and not keepdim:
            return self.pad([1, 0]).cumsum(0)[-1]
        return self._reduce("ReduceSum", dim, keepdim)

    mean = partialmethod(_reduce, "ReduceMean")
    amax, amin = partialmethod(_reduce, "ReduceMax"), partialmethod(_reduce, "ReduceMin")

    def cumsum(self, dim: int) -> Wire:
        return self.apply("CumSum", self, torch.tensor(dim, device="cpu"))

    def softmax(self, dim: int) -> Wire:
        return self.apply("Softmax", self, axis=dim)

    # Layers

    @staticmethod
    def einsum(equation: str, *operands: Wire) -> Wire:
        return operands[0].apply("Einsum", *operands, equation=equation)

    def linear(self, weight: Wire, bias: Wire | None = None) -> Wire:
        if self.ndim == 2:
            return self.apply("Gemm", self, weight, bias, transB=1)
        return self.reshape(-1, self.extents[-1]).linear(weight, bias).reshape(*self.extents[:-1], len(weight))

    def layer_norm(self, shape: Sequence[int], weight: Wire | None, bias: Wire | None, eps: float) -> Wire:
        scale = torch.ones(shape, dtype=self.dtype, device="cpu") if weight is None else weight
        return self.apply("LayerNormalization", self, scale, bias, axis=-len(shape), epsilon=eps * 1.0)

    def rms_norm(self, shape: Sequence[int], weight: Wire | None, eps: float) -> Wire:
        """In float32, as torch does it, since squares overflow float16."""
        x = self.float()
        x = (x / (x.apply("ReduceMean", x**2, list(range(x.ndim))[-len(shape) :]) + eps).sqrt()).to(self.dtype)
        return x if weight is None else x * weight

    def scaled_dot_product_attention(self, k: Wire, v: Wire, scale: float) -> Wire:
        """Many queries go in equal blocks, so that the scores that are held do not grow with their square."""
        keys, count = k.transpose(-1, -2), self.extents[-2]
        blocks = self.split(math.ceil(count / math.ceil(count / MOST_QUERIES)), -2) if count > MOST_QUERIES else [self]
        answers = [(block * scale @ keys).softmax(-1) @ v for block in blocks]
        return answers[0] if len(answers) == 1 else Wire.cat(answers, -2)

    def float(self) -> Wire:
        return self.to(torch.float32)
