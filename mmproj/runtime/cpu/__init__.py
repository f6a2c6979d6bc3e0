"""The CPU target. Kernels are chosen by what the processor can do."""

from functools import partial

import torch
from torch import fx

from mmproj.hir import Module, Phase, Rewritten, rewrite
from mmproj.hir.passes.products import fold_quick_gelu, merge_projections
from mmproj.runtime.cpu import onednn
from mmproj.runtime.cpu.blocks import in_blocks
from mmproj.runtime.cpu.int8 import quantise_products
from mmproj.runtime.cpu.rules import kernel_rule
from mmproj.runtime.cpu.trials import TRIALS
from mmproj.runtime.proofs import proving
from mmproj.runtime.target import Target


class Cpu(Target):
    @staticmethod
    def computes(device: torch.device, dtype: torch.dtype) -> bool:
        native = {torch.float32: True, torch.bfloat16: onednn.has_bfloat16(), torch.int8: onednn.has_int8()}
        return native.get(dtype, False)

    @property
    def capacity(self) -> int:
        return 16 << 20

    def phases(self) -> dict[str, Phase]:
        phases: dict[str, Phase] = {"merge": merge_projections, "fold": fold_quick_gelu, **super().phases()}
        if self.int8:
            phases["int8"] = partial(quantise_products, device=self.device)
        if onednn.available() and self.computes(self.device, self.dtype):
            phases["kernels"] = self._choose_kernels
        return phases

    def _choose_kernels(self, module: Module) -> Rewritten:
        # torch's own bfloat16 attention uses AMX where there is any.
        rule = kernel_rule(module, by_head=self.dtype == torch.float32 or not onednn.has_amx())
        return rewrite(module, proving(rule, TRIALS, self.device))

    def arranged(self, lowered: fx.GraphModule) -> fx.GraphModule:
        # Freeing one large block makes glibc reuse blocks up to that size, and not ask the system for each anew.
        torch.empty(31 << 20, dtype=torch.uint8, device=self.device)
        return lowered if self.compile else in_blocks(lowered)
