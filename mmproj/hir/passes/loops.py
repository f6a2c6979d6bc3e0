"""The pass that turns loops over clips into lookups.

A GPU does a lookup in a few calls, a CUDA graph can replay it, torch.compile fuses it, and ONNX can state it.
"""

from functools import partial

from mmproj.hir import ops
from mmproj.hir.module import Module
from mmproj.hir.node import Args, Node, Stage
from mmproj.hir.ops.gathers import gathered_frames, max_by_owner, mirrored_frames
from mmproj.hir.rewriting import Rewritten, rewrite, run_phases


def gather_loops(module: Module) -> Rewritten:
    """Replace `frames` and `item_max`, and then any `mirror` that no frames have read through."""
    return run_phases(module, {rule.__name__: partial(rewrite, rule=rule) for rule in (_looped, _mirrored)})


def _looped(node: Node, args: Args) -> Node | None:
    if node.stage is Stage.INITIALIZING:
        return None
    match node.op, args:
        case ops.item_max, (x, lengths):
            return max_by_owner(x, ops.spread(ops.starts(ops.ones(lengths)) + 1, lengths), lengths)
        case ops.frames, _:
            return _frames(*args)
    return None


def _mirrored(node: Node, args: Args) -> Node | None:
    if node.op is not ops.mirror or node.stage is Stage.INITIALIZING:
        return None
    extended = (signal := ops.mirror(*args)).operand("extended")
    return _frames(signal, extended, extended, size=1, hop=1, pad=0).reshape(-1)


def _frames(x: Node, lengths: Node, counts: Node, size: int, hop: int, pad: int) -> Node:
    first = ops.positions(counts) * hop - pad
    if x.op is not ops.mirror:
        return gathered_frames(x, ops.spread(ops.starts(lengths), counts), ops.spread(lengths, counts), first, size)
    x, lengths, extended, margin = x.args
    origins, lengths, last = (
        ops.spread(each, counts) for each in (ops.starts(lengths), lengths, extended - 2 * margin - 1)
    )
    return mirrored_frames(x, origins, lengths, first - margin, size, last, margin)
