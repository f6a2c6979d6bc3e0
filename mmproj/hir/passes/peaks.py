"""The pass that lets the pieces of a clip share one peak, as they would if the clip were not cut."""

from mmproj.hir import ops
from mmproj.hir.module import Module, Role
from mmproj.hir.ops.gathers import shared_max
from mmproj.hir.rewriting import rewrite


def share_peaks(module: Module) -> Module:
    """In the place of each piece's peak, the largest among those pieces of its clip that are in the same call."""
    names = module.named(Role.PEAK)
    if module.sizes is None or not names or (peak := module.outputs[names[0]]).op is shared_max:
        return module  # there is none, or it is shared already
    # Only a clip's last piece has no context after it.
    ends_clip = 1 - ops.clamp(ops.narrow(module.sizes, 1, 2, 1).reshape(-1), high=1)
    largest = shared_max(peak, ops.starts(ends_clip))
    return rewrite(module, lambda node, args: largest if node is peak else None).hir
