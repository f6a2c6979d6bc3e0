"""An ONNX graph as it is written, one operator at a time."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import count
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir import serde
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype
from torch import Tensor

OPSET = 20


class Draft:
    """As in a module, equal computations are one value, and each has its type and shape as soon as it is added.

    With `outer`, it is the body of a loop in that graph.
    """

    def __init__(self, outer: Draft | None = None) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="body" if outer else "mmproj")
        self._numbers: count[int] = outer._numbers if outer else count()
        self._known: dict[Hashable, ir.Value] = {}

    def fresh(self, stem: str) -> str:
        """A name that nothing else in the file has."""
        return f"{stem}_{next(self._numbers)}"

    def input(self, name: str, dtype: torch.dtype, shape: Sequence[int | str]) -> ir.Value:
        self.graph.inputs.append(value := ir.val(name, from_torch_dtype(dtype), shape))
        return value

    def output(self, name: str, value: ir.Value) -> None:
        """A copy takes the name, since one value may be several outputs."""
        (copy,) = self._append("Identity", [value], {}, [name])
        self.graph.outputs.append(copy)

    def stored(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.val(self.fresh(name), tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def constant(self, tensor: Tensor) -> ir.Value:
        if (key := (tensor.dtype, tensor.shape, tensor.numpy().tobytes())) not in self._known:
            self._known[key] = self.stored("constant", TorchTensor(tensor))
        return self._known[key]

    def add(
        self, operator: str, inputs: Sequence[ir.Value | None], outputs: int = 1, taken: int = 0, **attributes: Any
    ) -> ir.Value:
        """Of the operator's outputs, the one numbered `taken`."""
        if (key := (operator, taken, *inputs, *attributes.items())) not in self._known:
            names = [self.fresh(operator) for _ in range(outputs)]
            self._known[key] = self._append(operator, inputs, attributes, names)[taken]
        return self._known[key]

    def _append(
        self, operator: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any], names: list[str]
    ) -> Sequence[ir.Value]:
        node = ir.node(operator, inputs, attributes, outputs=[ir.val(name) for name in names], name=names[0])
        self.graph.append(node)
        given = {value.name: value for value in inputs if value is not None and value.name}
        types = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(operator, OPSET),
            serde.serialize_node(node),
            {name: serde.serialize_value(value).type for name, value in given.items()},
            {
                name: serde.serialize_tensor(tensor)
                for name, value in given.items()
                if (tensor := _axes_or_shape(value))
            },
            opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        )
        for name, value in zip(names, node.outputs, strict=True):
            value.type = serde.deserialize_type_proto_for_type(types[name])
            value.shape = serde.deserialize_type_proto_for_shape(types[name])
        return node.outputs


def _axes_or_shape(value: ir.Value) -> ir.TensorProtocol | None:
    """A constant of the kind that the shape of a result may depend on."""
    tensor = value.const_value
    return tensor if tensor is not None and tensor.dtype == ir.DataType.INT64 and tensor.size <= 16 else None
