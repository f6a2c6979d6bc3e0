"""From a module to an ONNX model. Each op's own torch function is run on wires, with the few exceptions below."""

from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Any

import onnx_ir as ir
import torch
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype
from torch import Tensor

from mmproj.errors import GraphError
from mmproj.export import attention
from mmproj.export.draft import Draft
from mmproj.export.wires import Wire
from mmproj.hir import Dim, Module, Node, Op, Source, Stage, ops, rewrite
from mmproj.hir.facts import static
from mmproj.hir.node import Args, evaluate, schedule
from mmproj.hir.passes.loops import gather_loops

_IR_VERSION = 9
"""The one that came with our opset."""


def _strided_conv(x: Wire, kernel: Wire, bias: Wire | None, pad_steps: int) -> Wire:
    x, kernel = (each.permute([0, 3, 1, 2]) for each in (x, kernel))
    return x.apply("Conv", x, kernel, bias, strides=(2, 2), pads=(pad_steps, 1, pad_steps, 1)).permute([0, 2, 3, 1])


def _power(x: Wire, points: int) -> Wire:
    """As two matrix products, which every engine has. Few have the DFT operator."""
    waves = torch.fft.rfft(torch.eye(x.extents[-1], dtype=torch.float64, device="cpu"), points)
    real, imaginary = x @ waves.real.float(), x @ waves.imag.float()
    return real * real + imaginary * imaginary


_OWN_FORMS: dict[Op, Callable[..., Wire]] = {
    ops.take: Wire.__getitem__,
    ops.trim: Wire.__getitem__,
    ops.strided_conv: _strided_conv,
    ops.power: _power,
}
"""For ops that ONNX states in another way than torch does."""

_LOOPS: dict[Op, Callable[..., Wire]] = {
    ops.attention: attention.attention,
    ops.query_attention: attention.query_attention,
}
"""For ops whose function loops over segments. It can do that itself only where their lengths are pinned."""


def to_model(module: Module, weights: Mapping[str, Tensor]) -> ir.Model:
    """The weights are not read until the model is saved, and then one at a time."""
    module = rewrite(gather_loops(module).hir, _centred).hir
    translation = _Translation(module, weights)
    for name, node in module.outputs.items():
        translation.draft.output(name, translation.wire(node).value)
    model = ir.Model(
        translation.draft.graph, ir_version=_IR_VERSION, producer_name="mmproj", producer_version=version("mmproj")
    )
    return RemoveUnusedNodesPass()(model).model


def _centred(node: Node, args: Args) -> Node | None:
    """Some engines take a variance in one pass, which fails on nearly equal values, such as a flat patch's pixels."""
    match node.op, args:
        case ops.layer_norm, (x, *rest) if Source.WEIGHTS not in x.sources and len(x.shape) == 2:
            return ops.layer_norm(x - ops.reduce(x, 1, "mean").reshape(-1, 1), *rest)
    return None


class _Translation:
    def __init__(self, module: Module, weights: Mapping[str, Tensor]) -> None:
        self.draft, self._weights = Draft(), weights
        self._symbols: dict[Node | None, str] = {}
        self._wires: dict[Node, Wire] = {}

        media, sizes = module.media, module.sizes
        named = {media.key: media} | ({} if sizes is None else {"sizes": sizes})
        named |= {node.key: node for op in (ops.media, ops.per_item, ops.given) for node in module.find(op)}
        if shared := named.keys() & module.outputs.keys():
            raise GraphError(f"in ONNX an output cannot have the name of an input, as {shared.pop()!r} has")
        for name, node in named.items():
            shape = [(name if n.lengths is not None else "pieces") if isinstance(n, Dim) else n for n in node.shape]
            self._wires[node] = Wire(self.draft, self.draft.input(name, node.dtype, shape))
        if sizes is not None:
            self._check_sizes(module, sizes)

    def wire(self, target: Node) -> Wire:
        """A node's value, once all that it needs has been added."""
        for node in schedule([target], stop=lambda node: node in self._wires or node.stage is Stage.INITIALIZING):
            if node not in self._wires and node.op is not ops.guard:
                self._wires[node] = self._stored(node) if node.stage is Stage.INITIALIZING else self._computed(node)
        return self._wires[target]

    def _stored(self, node: Node) -> Wire:
        def compute() -> TorchTensor:
            return TorchTensor(evaluate([node], lambda weight: self._weights[weight.key].to("cpu", weight.dtype))[0])

        tensor = ir.LazyTensor(compute, from_torch_dtype(node.dtype), ir.Shape(map(static, node.shape)))
        return Wire(self.draft, self.draft.stored(node.key if node.op is ops.weight else node.op.name, tensor))

    def _computed(self, node: Node) -> Wire:
        args: list[Any] = [self._wires[arg] if isinstance(arg, Node) else arg for arg in node.args]
        function = _OWN_FORMS.get(node.op, node.op.run)
        if all(node.args[at].fact.value is not None for at in node.op.host_positions):
            args = [node.args[at].fact.value if at in node.op.host_positions else arg for at, arg in enumerate(args)]
        else:
            function = _LOOPS.get(node.op, function)
        try:
            wire: Any = function(*args)
        except (AttributeError, InferenceError, TypeError, ValidationError) as error:
            raise GraphError(f"the op {node.op.name} cannot be written in ONNX: {error}") from error
        if not wire.value.is_graph_input():
            wire.value.shape = ir.Shape(self._shape(node))
        return wire

    def _shape(self, node: Node) -> list[int | str]:
        def named(rows: Dim) -> str:
            if rows.lengths not in self._symbols:
                self._symbols[rows.lengths] = self.draft.fresh("pieces" if rows.lengths is None else "rows")
            return self._symbols[rows.lengths] if rows.factor == 1 else f"{rows.factor}*{self._symbols[rows.lengths]}"

        return [named(extent) if isinstance(extent, Dim) else extent for extent in node.shape]

    def _check_sizes(self, module: Module, sizes: Node) -> None:
        """All else reads the sizes and the media through these checks, so it cannot run before them."""

        def cut(node: Node, rows: Wire) -> None:
            # Not a slice, whose length OpenVINO rounds to float32.
            parts = Wire.stack([rows, self._wires[node].shape[0] - rows])
            self._wires[node] = kept = rows.apply("Split", self._wires[node], parts, outputs=2)
            kept.value.shape = ir.Shape(self._shape(node))

        def require(holds: Wire, requirement: str) -> None:
            self._wires = {
                node: wire for node, wire in self._wires.items() if node.stage is not Stage.LAYOUT or node is sizes
            }
            self._symbols.clear()
            cut(sizes, self._wires[sizes].shape[0] * _one_if(holds, requirement))

        require(self._wires[sizes] >= 0, "sizes must not be negative")
        for guard in module.find(ops.guard):
            if guard.stage is Stage.LAYOUT:
                require(self.wire(guard.operand("holds")), guard.operand("requirement"))
        media, lengths = module.media, module.media.operand("lengths")
        require(self.wire(lengths).sum() == self._wires[media].shape[0], f"the sizes must add up to the {media.key}")
        cut(media, self.wire(lengths).sum())


def _one_if(holds: Wire, requirement: str) -> Wire:
    """Otherwise zero, and an error: ONNX has no assertion, so a failed check makes a lookup past a table's end.

    Most engines then stop, and name the node. For those that go on, the zero leaves no pieces, and so no result.
    """
    passed = holds.to(torch.int64).amin()
    zero = passed.apply("Gather", [0], 1 - passed)
    node = zero.value.producer()
    assert node is not None
    node.name = zero.draft.fresh(f"this input does not fit the model: {requirement}; check")
    return passed + zero
