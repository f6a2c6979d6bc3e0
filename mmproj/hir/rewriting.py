"""The one driver behind every pass, and the transform that chains passes into phases."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from mmproj.errors import GraphError
from mmproj.hir.module import Module
from mmproj.hir.node import Args, Node

Rule = Callable[[Node, Args], Node | None]
"""Given a node and its rewritten arguments, return what replaces it, or None to keep its op."""


class Rewritten(NamedTuple):
    """What a rewrite gives: the new module, and the way to it from the old."""

    hir: Module
    nodes: dict[Node, Node]
    """From an old node to the new one that holds its value. A node that was fused away has no entry."""


Phase = Callable[[Module], Rewritten]


def rewrite(module: Module, rule: Rule) -> Rewritten:
    """Build the module again through a rule. Facts are checked anew, and what nothing uses falls away."""
    moved: dict[Node, Node] = {}
    for old in module.nodes:
        args = tuple(moved[arg] if isinstance(arg, Node) else arg for arg in old.args)
        if (new := rule(old, args)) is None:
            new = Node.of(old.op, args, tuple(moved[guard] for guard in old.controls))
        # Rules need not think of guards: any that one has dropped is put back here.
        moved[old] = new.after(*(moved[guard] for guard in old.guards))
    result = replace(module, outputs={name: moved[node] for name, node in module.outputs.items()})
    alive = set(result.nodes)
    return Rewritten(result, {old: new for old, new in moved.items() if new in alive})


def private_operands(module: Module, node: Node, args: Args) -> set[Node]:
    """Those of a node's rewritten arguments that nothing else reads, so that a rule may fuse them away."""
    return {new for old, new in zip(node.args, args, strict=True) if isinstance(old, Node) and module.uses[old] == 1}


def run_phases(module: Module, phases: Mapping[str, Phase], stop_after: str | None = None) -> Rewritten:
    """Apply the phases in order, up to and including `stop_after`."""
    names: Sequence[str] = list(phases)
    if stop_after is not None:
        if stop_after not in phases:
            raise GraphError(f"there is no phase {stop_after!r}; this target has {', '.join(phases)}")
        names = names[: names.index(stop_after) + 1]
    nodes = {node: node for node in module.nodes}
    for name in names:
        module, moved = phases[name](module)
        nodes = {old: moved[new] for old, new in nodes.items() if new in moved}
    return Rewritten(module, nodes)
