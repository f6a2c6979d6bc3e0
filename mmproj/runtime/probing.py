"""Watching a run node by node: where its time goes, and where it parts from another."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmproj.hir import Module, Node, ProjectionGraph, SizesLike
from mmproj.hir.drawing import own_weight
from mmproj.runtime.binding import bind
from mmproj.runtime.cpu import onednn
from mmproj.runtime.cpu.fused.products import fused_product, panels
from mmproj.runtime.cpu.fused.rows import fused_levels, weight_levels
from mmproj.runtime.cpu.int8 import TOLERANCE as INT8_TOLERANCE
from mmproj.runtime.cpu.jit import instructions
from mmproj.runtime.plan import Plan
from mmproj.runtime.proofs import dtype_name, flaws, tolerance_of


def describe(module: Module, node: Node) -> str:
    """A node as the module's listing numbers it, with the first weight that it reads."""
    return f"%{module.nodes.index(node)} {node.op.name} {own_weight(node)}".strip()


def _timed(device: torch.device, compute: Any) -> tuple[Tensor, float]:
    started, result = time.perf_counter(), compute()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return result, time.perf_counter() - started


def ceiling(device: torch.device, dtype: torch.dtype, int8: bool = False) -> float:
    """The best rate at which the device does a large matrix product, in FLOP/s."""
    rows, inner, columns = (1024, 1024, 3072) if device.type == "cpu" else (8192, 8192, 8192)
    # Equal numbers would draw less power than real ones, so that a GPU would keep a higher clock.
    generator = torch.Generator("cpu").manual_seed(0)
    block = torch.randn(1024, inner, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)
    x, weight = (block.repeat(count // len(block), 1) for count in (rows, columns))
    products: list[Callable[[], Tensor]] = [lambda: x @ weight.T]
    if (
        device.type == "cpu"
        and onednn.available()
        and not flaws(device)
        and (dtype == torch.float32 or (dtype == torch.bfloat16 and onednn.has_bfloat16()))
    ):
        packed = onednn.packed(weight)
        products.append(lambda: onednn.product(x, packed))
    if device.type == "cpu" and (known := instructions.chosen()) and dtype in known.floats and not flaws(device):
        left, right = (fused_levels.run("x0", x), weight_levels.run(weight)) if int8 else (x, weight)
        products.append(partial(fused_product.run, left, panels.run(right), inner, columns, "x0", dtype_name(dtype)))
    return 2 * rows * inner * columns / min(_timed(device, product)[1] for product in products for _ in range(12))


class Timing(NamedTuple):
    node: Node
    seconds: float
    flops: int


@dataclass(frozen=True, repr=False)
class Profile:
    """Where a run's time went. `ceiling` is the device's best rate, in FLOP/s."""

    hir: Module
    timings: list[Timing]
    ceiling: float

    def __repr__(self) -> str:
        by_op = defaultdict(list)
        for timing in self.timings:
            by_op[timing.node.op.name].append(timing)
        ranked = sorted(by_op.items(), key=lambda pair: -sum(timing.seconds for timing in pair[1]))
        slowest = sorted(self.timings, key=lambda timing: -timing.seconds)[:5]
        groups = [("all", self.timings), *((f"{name} x {len(each)}", each) for name, each in ranked[:8])]
        lines = [self._line(*group) for group in (*groups, *((describe(self.hir, t.node), [t]) for t in slowest))]
        return "\n".join([f"      ms   GFLOP  of the ceiling, {self.ceiling / 1e9:.0f} GFLOP/s", *lines])

    def _line(self, name: str, timings: list[Timing]) -> str:
        seconds, flops = sum(timing.seconds for timing in timings), sum(timing.flops for timing in timings)
        return f"{seconds * 1e3:8.2f} {flops / 1e9:7.1f} {flops / seconds / self.ceiling:5.0%}  {name}"


def profile(plan: Plan, media: Tensor, sizes: SizesLike | None = None, runs: int = 3) -> Profile:
    """Each node's best time in a few runs, beside the rate at which the device can do matrix products.

    Args:
        plan: What `bind` gives. It is run node by node, uncompiled, as one batch.
        media: As the plan takes it.
        sizes: The items' sizes, unless the graph pins them.
        runs: How many times to run it.

    Returns:
        A profile, which prints as a table. Its `timings` give each node's seconds and FLOPs.

    Raises:
        GraphError: If the media and the sizes do not fit the plan.

    Example:
        print(mmproj.profile(run, *mmproj.graph_inputs(config, "image", "photo.jpg")))
    """
    best: dict[Node, float] = {}

    def watch(node: Node, compute: Any) -> Tensor:
        result, seconds = _timed(plan.target.device, compute)
        best[node] = min(seconds, best.get(node, seconds))
        return result

    for _ in range(runs):
        plan.step_through(watch, media, sizes)
    timings = [Timing(node, seconds, plan.hir.flops(sizes, [node])) for node, seconds in best.items()]
    return Profile(plan.hir, timings, ceiling(plan.target.device, plan.target.dtype, plan.target.int8))


@dataclass(frozen=True, repr=False)
class Comparison:
    """How far each node of one binding lies from another's."""

    hir: Module
    errors: dict[Node, float]
    """The relative error of each node by itself, in the order of the run."""
    tolerance: float

    @property
    def guilty(self) -> Node | None:
        """The first node whose error is past the tolerance."""
        return next((node for node, error in self.errors.items() if not error <= self.tolerance), None)

    def __repr__(self) -> str:
        verdict = "no node is" if self.guilty is None else f"{describe(self.hir, self.guilty)} is the first node"
        worst = sorted(self.errors, key=lambda node: -self.errors[node])[:5]
        lines = (f"  {self.errors[node]:.1e}  {describe(self.hir, node)}" for node in worst)
        return "\n".join([f"{verdict} off by more than {self.tolerance:.0e}. The largest errors:", *lines])


def _tolerance(plan: Plan) -> float:
    return max(tolerance_of(plan.target.dtype), INT8_TOLERANCE if plan.target.int8 else 0)


def compare(
    graph: ProjectionGraph,
    weights: Mapping[str, Tensor],
    media: Tensor,
    sizes: SizesLike | None = None,
    *,
    reference: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    **subject: Any,
) -> Comparison:
    """Find the node at which one binding of a graph parts from another.

    Each node is fed the reference's values, so an error shows where it arises and not in all that follows.

    Args:
        graph: What a builder gives.
        weights: As for `bind`.
        media: As a plan takes it.
        sizes: The items' sizes, unless the graph pins them.
        reference: `bind`'s keywords for the binding that is trusted. By default, plain ops in float32 on the CPU.
        tolerance: The relative error that a node may have. By default, what rounding to the dtype can explain.
        subject: `bind`'s keywords for the binding in doubt, such as `device` and `dtype`.

    Returns:
        A comparison, which prints as a verdict. `guilty` is the first node past the tolerance, or None.

    Raises:
        MmprojError: Whatever `bind` or a plan raises.

    Example:
        print(mmproj.compare(graph, checkpoint, *mmproj.graph_inputs(config, "image"), dtype="bfloat16"))
    """

    def bound(how: Mapping[str, Any]) -> tuple[Plan, dict[Node, Node]]:
        plan = bind(graph, weights, **how)
        moved = plan.target.transform(graph.hir, how.get("stop_after")).nodes
        return plan, {new: old for old, new in moved.items()}

    expected: dict[Node, Tensor] = {}
    errors: dict[Node, float] = {}
    plan, origins = bound(reference or {"device": "cpu", "dtype": "float32", "stop_after": "precision"})

    def record(node: Node, compute: Any) -> Tensor:
        result = compute()
        if node in origins and result.is_floating_point():
            expected[origins[node]] = result.cpu()
        return result

    def check(node: Node, compute: Any) -> Tensor:
        result, wanted = compute(), expected.pop(origins.get(node, node), None)
        if wanted is None:
            return result
        errors[origins[node]] = float((result.cpu().float() - wanted).norm() / wanted.float().norm().clamp(min=1e-30))
        return wanted.to(result)

    plan.step_through(record, media, sizes)
    references_own = _tolerance(plan)
    plan, origins = bound(subject)
    plan.step_through(check, media, sizes)
    return Comparison(graph.hir, errors, tolerance or max(references_own, _tolerance(plan)))
