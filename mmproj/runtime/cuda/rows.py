"""Writing the Triton kernel for a stretch of row-by-row ops: it loads the inputs, chains the formulas, and stores.

All values of a stretch have one shape, seen as [rows, parts, width]. A line is one part of one row, such as a head.
"""

import hashlib
import linecache
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mmproj.hir import Node, ops
from mmproj.hir.facts import static
from mmproj.hir.node import OPS
from mmproj.runtime.proofs import Noise, proven, tolerance_of

COMPILER_OPTIONS = {"enable_fp_fusion": True}
"""A product and a sum may be one instruction. Triton 3.9 warns unless a launch says so, as its default is to change."""
WHOLE_LINE = {ops.layer_norm, ops.rms_norm, ops.rotate}
"""These read across a line, so a tile must hold all of it."""
_UNCHANGED = {ops.cast, ops.delicate}
"""All is float32 within a kernel."""
_SINGLE_ELEMENTS = {ops.add, OPS["sub"], ops.mul, ops.clamp, *ops.ACTIVATIONS.values()}
_WIDEST = 16_384
_TILE = 2048

_SOURCE = """
def kernel({parameters}, lines):
    line = tl.program_id(0) * {lines} + tl.arange(0, {lines})[:, None]
    column = tl.program_id(1) * {columns} + tl.arange(0, {columns})[None, :]
    row, part = (line // {parts}).to(tl.int64), line % {parts}
    {body}
"""

Kernel = Callable[..., list[Tensor]]


def has_formula(node: Node) -> bool:
    """Whether a fused kernel can compute this node."""
    if node.op not in WHOLE_LINE | _UNCHANGED | _SINGLE_ELEMENTS or len(node.shape) < 2:
        return False
    operands = node.inputs[:1] if node.op is ops.rotate else node.inputs
    parts = node.shape[1:-1]
    simple = all(_aligned(each, node)[1:-1] in (parts, (1,) * len(parts)) for each in operands)
    return simple and node.dtype.is_floating_point and node.width <= _WIDEST


def _aligned(operand: Node, node: Node) -> tuple[Any, ...]:
    """An operand's shape as broadcasting sees it."""
    return (1,) * (len(node.shape) - len(operand.shape)) + operand.shape


@dataclass(frozen=True)
class Stretch:
    """Steps in the order of the run, with the values that they read and those of theirs that others read."""

    inputs: list[Node]
    steps: list[Node]
    outputs: list[Node]

    def kernel(self, device: torch.device) -> Kernel | None:
        """From the inputs' values to the outputs'. None if it fails its trial."""
        source, run = self._source(), self._launcher()
        dtypes = [node.dtype for node in (*self.inputs, *self.steps)]
        digest = hashlib.sha256(f"{source}{dtypes}".encode()).hexdigest()[:6]
        name = f"fused {'+'.join(step.op.name for step in self.steps)} ({digest})"
        tolerance = max(tolerance_of(step.dtype) for step in self.steps)
        return run if proven(name, device, dtypes[-1], lambda noise: self._trial(run, noise), tolerance) else None

    def _trial(self, run: Kernel, noise: Noise) -> tuple[Tensor, Tensor]:
        def sample(node: Node) -> Tensor:
            shape = (5, *node.shape[1:]) if self._has_rows(node) else node.shape
            values = noise(*map(static, shape), dtype=torch.float32)
            return (values if node.dtype.is_floating_point else values.abs() * 50).to(node.dtype)

        values = {node: sample(node) for node in self.inputs}
        results = run(*values.values())
        for step in self.steps:
            values[step] = step.op.run(*(values[arg] if isinstance(arg, Node) else arg for arg in step.args))
        expected = [values[node] for node in self.outputs]
        return torch.stack([each.float() for each in results]), torch.stack([each.float() for each in expected])

    def _has_rows(self, node: Node) -> bool:
        return len(node.shape) == len(self.steps[0].shape) and node.shape[0] == self.steps[0].shape[0]

    @property
    def _row(self) -> tuple[int, ...]:
        return tuple(map(static, self.steps[0].shape[1:]))

    @property
    def _tile(self) -> tuple[int, int]:
        """Its lines and columns."""
        columns = 1 << (self._row[-1] - 1).bit_length()
        if not any(step.op in WHOLE_LINE for step in self.steps):
            columns = min(columns, 512)
        return max(_TILE // columns, 1), columns

    def _source(self) -> str:
        (*parts, width), (lines, columns) = self._row, self._tile
        names = {node: f"v{number}" for number, node in enumerate([*self.inputs, *self.steps])}
        body = [f"{names[node]} = {self._load(node, number)}.to(tl.float32)" for number, node in enumerate(self.inputs)]
        for step in self.steps:
            body.append(f"{names[step]} = {names[step.operand('x')] if step.op in _UNCHANGED else _call(step, names)}")
        place, inside = f"line.to(tl.int64) * {width} + column", f"(line < lines) & (column < {width})"
        body += [f"tl.store(y{number} + {place}, {names[node]}, {inside})" for number, node in enumerate(self.outputs)]
        parameters = [f"x{number}" for number in range(len(self.inputs))]
        parameters += [f"y{number}" for number in range(len(self.outputs))]
        parameters += [f"stride{number}" for number, node in enumerate(self.inputs) if self._has_rows(node)]
        layout = {"lines": lines, "columns": columns, "parts": math.prod(parts)}
        return _SOURCE.format(parameters=", ".join(parameters), body="\n    ".join(body), **layout)

    def _load(self, node: Node, number: int) -> str:
        *parts, width = _aligned(node, self.steps[0])[1:]
        terms, bounds = [f"x{number}"], []
        if self._has_rows(node):
            terms.append(f"row * stride{number}")
            bounds.append("(line < lines)")
        if any(step.op is ops.rotate and node in step.inputs[1:] for step in self.steps):
            terms.append(f"(column // {2 * width} * {width} + column % {width})")  # both of a pair take one angle
        else:
            terms += [f"part * {width}"] * (math.prod(parts) > 1) + ["column"] * (width > 1)
        if "column" in terms[-1]:
            bounds.append(f"(column < {self._row[-1]})")
        return f"tl.load({' + '.join(terms)}, {' & '.join(bounds) or None})"

    def _launcher(self) -> Kernel:
        source, row, (lines, columns) = self._source(), self._row, self._tile
        parts, across, warps = math.prod(row[:-1]), -(-row[-1] // columns), min(max(lines * columns // 512, 4), 16)
        dtypes = [node.dtype for node in self.outputs]
        with_rows = [number for number, node in enumerate(self.inputs) if self._has_rows(node)]

        def run(*inputs: Tensor) -> list[Tensor]:
            inputs, like = tuple(map(dense_rows, inputs)), inputs[with_rows[0]]
            count, strides = like.shape[0], [inputs[number].stride(0) for number in with_rows]
            outputs = [like.new_empty((count, *row), dtype=dtype) for dtype in dtypes]
            grid = -(-count * parts // lines), across
            _compiled(source)[grid](*inputs, *outputs, *strides, count * parts, num_warps=warps, **COMPILER_OPTIONS)
            return outputs

        return run


def _call(step: Node, names: dict[Node, str]) -> str:
    args = [names[arg] if isinstance(arg, Node) else repr(None if arg is None else float(arg)) for arg in step.args]
    if step.op is ops.rotate:
        args.append(str(step.operand("cos").width))
    if step.op in WHOLE_LINE:
        args += ["column", str(step.width)]
    return f"{step.op.name}({', '.join(args)})"


def dense_rows(x: Tensor) -> Tensor:
    """Kernels take any distance between rows, as a slice of a wider value has, but no gaps within one."""
    return x if x.is_contiguous() or x[:1].is_contiguous() else x.contiguous()


@cache
def _compiled(source: str) -> Any:
    import triton  # it is slow to load, and not every installation of torch has it

    from mmproj.runtime.cuda import formulas

    # Triton reads a function's source, which Python looks up by the name of its file.
    file, namespace = f"<mmproj kernel {hashlib.sha256(source.encode()).hexdigest()}>", dict(vars(formulas))
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), namespace)
    return triton.jit(namespace["kernel"], do_not_specialize=["lines"])
