"""The instruction sets for which kernels are compiled. All that tells them apart is in this table."""

import os
import sys
from dataclasses import dataclass
from functools import cache

import torch

from mmproj.errors import ConfigError


@dataclass(frozen=True, eq=False)
class InstructionSet:
    name: str
    features: tuple[str, ...]
    """As `torch.cpu.get_capabilities` names them. LLVM's names are the same, less the underscore."""
    lanes: int
    """The 32-bit words in a vector."""
    tile_vectors: int
    """The vectors in each row of a tile. Six such rows fit in the registers, beside one step's operands."""
    dots: dict[torch.dtype, str]
    """For each dtype that is narrower than a word, the LLVM intrinsic that multiplies words of it."""

    @property
    def has_scaling(self) -> bool:
        """Whether one instruction takes a float's fraction, and one multiplies by a power of 2."""
        return "avx512_dq" in self.features

    @property
    def floats(self) -> tuple[torch.dtype, ...]:
        """The dtypes of the tensors that kernels take and give."""
        return (torch.float32, torch.bfloat16) if torch.bfloat16 in self.dots else (torch.float32,)

    @property
    def has_vnni(self) -> bool:
        """Without it, two neighbouring products of bytes are first summed in 16 bits, where they may saturate."""
        return any(feature.endswith("vnni") for feature in self.features)


_AVX2 = "avx2", "fma3"
_AVX512 = *_AVX2, "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl"
_VNNI = {torch.uint8: "llvm.x86.avx512.vpdpbusd.512"}
_PAIRS_512 = {torch.uint8: "llvm.x86.avx512.pmaddubs.w.512", torch.int16: "llvm.x86.avx512.pmaddw.d.512"}
_PAIRS_256 = {torch.uint8: "llvm.x86.avx2.pmadd.ub.sw", torch.int16: "llvm.x86.avx2.pmadd.wd"}
_BF16 = {torch.bfloat16: "llvm.x86.avx512bf16.dpbf16ps.512"}

INSTRUCTION_SETS = (
    InstructionSet("avx512_bf16", (*_AVX512, "avx512_vnni", "avx512_bf16"), 16, 4, _VNNI | _BF16),
    InstructionSet("avx512_vnni", (*_AVX512, "avx512_vnni"), 16, 4, _VNNI),
    InstructionSet("avx512", _AVX512, 16, 4, _PAIRS_512),
    InstructionSet("avx_vnni", (*_AVX2, "avx_vnni"), 8, 2, {torch.uint8: "llvm.x86.avx512.vpdpbusd.256"}),
    InstructionSet("avx2", _AVX2, 8, 2, _PAIRS_256),
)
"""The best comes first."""


def supported() -> list[InstructionSet]:
    """Those that run here. torch says how wide a vector may be, since it also asks the operating system."""
    widest = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 0) if sys.platform == "linux" else 0
    has = torch.cpu.get_capabilities().get
    return [each for each in INSTRUCTION_SETS if each.lanes <= widest and all(map(has, each.features))]


@cache
def chosen() -> InstructionSet | None:
    """The best that runs here, unless MMPROJ_INSTRUCTIONS names another, or is "none"."""
    choices = {each.name: each for each in supported()} | {"none": None}
    name = os.environ.get("MMPROJ_INSTRUCTIONS") or next(iter(choices))
    if name not in choices:
        raise ConfigError(f"MMPROJ_INSTRUCTIONS is {name!r}; on this machine, choose from {', '.join(choices)}")
    return choices[name]


def current() -> InstructionSet:
    """The chosen one, for code that cannot do without."""
    if (instructions := chosen()) is None:
        raise ConfigError("fused kernels need Linux, and an x86-64 CPU with AVX2")
    return instructions
