"""A module's run nodes as a torch.fx graph, one call a node."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, fx

from mmproj.hir import Module, Node, Stage
from mmproj.hir.passes.loops import gather_loops


class Operand(NamedTuple):
    """A value that a call reads, and where. The lowered graph takes as arguments those that no call computes."""

    node: Node
    on_host: bool = False


def _call_for(module: Module, node: Node, opaque: bool) -> tuple[Callable[..., Tensor], list[Any]]:
    args = [
        Operand(arg, at in node.op.host_positions) if isinstance(arg, Node) else arg for at, arg in enumerate(node.args)
    ]
    if not (opaque and (node.op.host or node.op.kernel)):
        return node.op.run, args
    from mmproj.runtime.opaque import opaque_call

    function, leading = opaque_call(module, node)
    before = [
        Operand(arg, on_host=arg not in node.inputs and bool(node.op.host)) if isinstance(arg, Node) else arg
        for arg in leading
    ]
    return function, before + [arg for arg in args if isinstance(arg, Operand)]


def lower(module: Module, gathers: bool = False, opaque: bool = False) -> tuple[fx.GraphModule, list[Operand]]:
    """The graph, which returns the module's outputs in order, and the operands that it takes.

    With `gathers`, loops over clips become lookups; each step still names the node of `module` that it computes. With
    `opaque`, torch.compile does not look into kernels.
    """
    module, moved = gather_loops(module) if gathers else (module, {})
    originals = {new: old for old, new in moved.items()}
    outputs = [Operand(node) for node in module.outputs.values()]
    calls, read = {}, dict.fromkeys(outputs)
    for node in reversed(module.nodes):
        if node.stage is Stage.RUN and not node.op.source and Operand(node) in read:
            calls[node] = _call_for(module, node, opaque)
            read |= dict.fromkeys(arg for arg in calls[node][1] if isinstance(arg, Operand))
    operands = [operand for operand in reversed(read) if operand.node not in calls]

    graph = fx.Graph()
    values = {operand: graph.placeholder(f"{operand.node.op.name}_{number}") for number, operand in enumerate(operands)}
    for node, (function, args) in reversed(calls.items()):
        arguments = tuple(values[arg] if isinstance(arg, Operand) else arg for arg in args)
        values[Operand(node)] = graph.create_node("call_function", function, arguments, name=node.op.name)
    for operand, step in values.items():
        step.meta["node"] = originals.get(operand.node, operand.node)
    graph.output(tuple(values[operand] for operand in outputs))
    return fx.GraphModule({}, graph), operands
