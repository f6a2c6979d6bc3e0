"""Running an MLP a block of rows at a time.

For a large item its hidden values would be too large for the allocator to keep, and mapping them afresh in every
layer takes up to a fifth of a run.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, fx

from mmproj.hir import Dim, Node, Stage
from mmproj.hir.node import Reach
from mmproj.runtime.cpu.onednn import even_blocks

_BYTES, _MOST_BYTES = 10 << 20, 28 << 20
"""For a block's widest value. It takes more than the first only to reach `_ROWS`."""
_ROWS = 768
"""Enough to pay for reading all the weights again."""


def in_blocks(lowered: fx.GraphModule) -> fx.GraphModule:
    """The same graph, with one call in place of each stretch that widens rows and narrows them again."""
    graph = copy.deepcopy(lowered.graph)
    for last in reversed(graph.nodes):
        if len(steps := _wide_stretch(last)) > 1:
            inputs = list(dict.fromkeys(each for step in steps for each in step.all_input_nodes if each not in steps))
            last.target, last.args = _blockwise(steps, inputs), tuple(inputs)
            for step in reversed(steps[:-1]):
                graph.erase_node(step)
    return fx.GraphModule({}, graph)


def _wide_stretch(last: fx.Node) -> list[fx.Node]:
    """`last`, after the wider values that serve it alone, in the order of the run."""
    steps = [last] if _is_row_by_row(last) and _node(last).op.cost(*_node(last).args) else []
    for step in steps:
        for each in step.all_input_nodes:
            is_private = each not in steps and all(user in steps for user in each.users)
            if is_private and _is_row_by_row(each) and _node(each).row_bytes > _node(last).row_bytes:
                steps.append(each)
    return steps[::-1]


def _blockwise(steps: list[fx.Node], inputs: list[fx.Node]) -> Callable[..., Tensor]:
    graph = fx.Graph()
    values = {each: graph.placeholder(each.name) for each in inputs}
    for step in steps:
        values[step] = graph.node_copy(step, values.__getitem__)
    graph.output(values[steps[-1]])
    run, has_rows = fx.GraphModule({}, graph).forward, [_node(each).stage is not Stage.INITIALIZING for each in inputs]
    widest = max(_node(step).row_bytes for step in steps)
    most_rows = max(_BYTES // widest, min(_ROWS, _MOST_BYTES // widest), 1)

    def blockwise(*args: Tensor) -> Tensor:
        if (count := len(args[has_rows.index(True)])) <= most_rows:
            return run(*args)
        blocks = even_blocks(count, most_rows)
        return torch.cat([run(*(x[at] if cut else x for x, cut in zip(args, has_rows, strict=True))) for at in blocks])

    return blockwise


def _node(step: fx.Node) -> Node:
    return step.meta["node"]


def _is_row_by_row(step: fx.Node) -> bool:
    if step.op != "call_function" or not (node := _node(step)).shape or not isinstance(node.shape[0], Dim):
        return False
    aligned = all(each.shape[:1] == node.shape[:1] or each.stage is Stage.INITIALIZING for each in node.inputs)
    return aligned and not node.op.host and node.op.reach(*node.args) == Reach()
