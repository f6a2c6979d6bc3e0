"""The typed graph IR. It knows no model family and no device."""

from mmproj.hir import ops
from mmproj.hir.facts import Dim, Fact
from mmproj.hir.module import Module, ProjectionGraph, Role, Size, SizesLike, Spelling
from mmproj.hir.node import Node, Op, Source, Stage
from mmproj.hir.rewriting import Phase, Rewritten, rewrite, run_phases

__all__ = [
    "Dim", "Fact", "Module", "Node", "Op", "Phase", "ProjectionGraph", "Rewritten", "Role", "Size", "SizesLike",
    "Source", "Spelling", "Stage", "ops", "rewrite", "run_phases",
]  # fmt: skip
