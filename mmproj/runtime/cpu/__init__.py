"""The CPU target. Kernels are chosen by what the processor can do."""

from functools import partial

import torch
from torch import fx

from mmproj.hir import Module, Phase, Rewritten, rewrite
from mmproj.hir.passes.products import fold_quick_gelu, merge_projections, unroll_taps
from mmproj.runtime.allocating import REUSED_BYTES
from mmproj.runtime.cpu import onednn
from mmproj.runtime.cpu.blocks import in_blocks
from mmproj.runtime.cpu.convolutions import unfold_spectrograms
from mmproj.runtime.cpu.fused.fusion import fuse
from mmproj.runtime.cpu.int8 import round_products
from mmproj.runtime.cpu.jit import instructions
from mmproj.runtime.cpu.rules import kernel_rule
from mmproj.runtime.cpu.trials import TRIALS
from mmproj.runtime.proofs import proving
from mmproj.runtime.target import Target


class Cpu(Target):
    @staticmethod
    def computes(device: torch.device, dtype: torch.dtype) -> bool:
        has_kernels = instructions.chosen() is not None
        native = {torch.float32: True, torch.bfloat16: onednn.has_bfloat16(), torch.int8: has_kernels}
        return native.get(dtype, False)

    @property
    def capacity(self) -> int:
        return 16 << 20

    def phases(self) -> dict[str, Phase]:
        phases: dict[str, Phase] = {"merge": merge_projections, "fold": fold_quick_gelu, **super().phases()}
        if self.int8:
            phases["int8"] = round_products
        if self._fuses():
            phases |= {"unfold": unfold_spectrograms, "unroll": unroll_taps, "fuse": partial(fuse, int8=self.int8)}
        if onednn.available() and self.computes(self.device, self.dtype):
            phases["kernels"] = self._choose_kernels
        return phases

    def _fuses(self) -> bool:
        """oneDNN's bfloat16 products use AMX where there is any, and our kernels do not."""
        known, leaves_to_amx = (
            instructions.chosen(),
            self.dtype == torch.bfloat16 and onednn.has_amx() and not self.int8,
        )
        return known is not None and self.dtype in known.floats and not leaves_to_amx

    def _choose_kernels(self, module: Module) -> Rewritten:
        # torch's own bfloat16 attention uses AMX where there is any.
        rule = kernel_rule(module, by_head=self.dtype == torch.float32 or not onednn.has_amx())
        return rewrite(module, proving(rule, TRIALS, self.device))

    def arranged(self, lowered: fx.GraphModule) -> fx.GraphModule:
        # Freeing one large block makes glibc reuse blocks up to that size, and not ask the system for each anew.
        torch.empty(REUSED_BYTES, dtype=torch.uint8, device=self.device)
        return lowered if self.compile else in_blocks(lowered)
