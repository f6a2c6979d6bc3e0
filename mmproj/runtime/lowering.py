"""A module's run nodes as a torch.fx graph, one call a node."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, fx

from mmproj.hir import Module, Node, Stage
from mmproj.runtime.gathers import gather_call


class Slot(NamedTuple):
    """An argument of the lowered graph: a value that is computed earlier, or that the caller gives."""

    node: Node
    on_host: bool = False


def _call_for(module: Module, node: Node, gathers: bool, sealed: bool) -> tuple[Callable[..., Tensor], list[Any]]:
    if gathers and (gather := gather_call(node)):
        return gather[0], [Slot(arg) if isinstance(arg, Node) else arg for arg in gather[1]]
    args = [
        Slot(arg, at in node.op.host_positions) if isinstance(arg, Node) else arg for at, arg in enumerate(node.args)
    ]
    if not (sealed and (node.op.host or node.op.kernel)):
        return node.op.run, args
    from mmproj.runtime.opaque import sealed_call

    function, leading = sealed_call(module, node)
    before = [
        Slot(arg, on_host=arg not in node.inputs and bool(node.op.host)) if isinstance(arg, Node) else arg
        for arg in leading
    ]
    return function, before + [arg for arg in args if isinstance(arg, Slot)]


def lower(module: Module, gathers: bool = False, sealed: bool = False) -> tuple[fx.GraphModule, list[Slot]]:
    """The graph, which returns the module's outputs in order, and the slots that it takes.

    With `gathers`, loops over clips become lookups. With `sealed`, torch.compile does not look into kernels.
    """
    outputs = [Slot(node) for node in module.outputs.values()]
    calls, read = {}, dict.fromkeys(outputs)
    for node in reversed(module.nodes):  # backwards, since a gather may read past its input
        if node.stage is Stage.RUN and not node.op.source and Slot(node) in read:
            calls[node] = _call_for(module, node, gathers, sealed)
            read |= dict.fromkeys(arg for arg in calls[node][1] if isinstance(arg, Slot))
    slots = [slot for slot in reversed(read) if slot.node not in calls]

    graph = fx.Graph()
    values = {slot: graph.placeholder(f"{slot.node.op.name}_{number}") for number, slot in enumerate(slots)}
    for node, (function, args) in reversed(calls.items()):
        arguments = tuple(values[arg] if isinstance(arg, Slot) else arg for arg in args)
        values[Slot(node)] = graph.create_node("call_function", function, arguments, name=node.op.name)
    for slot, step in values.items():
        step.meta["node"] = slot.node
    graph.output(tuple(values[slot] for slot in outputs))
    return fx.GraphModule({}, graph), slots
