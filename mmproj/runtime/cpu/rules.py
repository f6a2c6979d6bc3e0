"""Which of the CPU's kernels computes each node."""

from mmproj.hir import Module, Node, Stage, ops
from mmproj.hir.node import Args
from mmproj.hir.rewriting import Rule, private_operands
from mmproj.runtime.cpu import kernels, onednn
from mmproj.runtime.cpu.attention import attention_by_head


def kernel_rule(module: Module, by_head: bool) -> Rule:
    """`by_head` says whether our attention is faster here than torch's."""

    def rule(node: Node, args: Args) -> Node | None:
        if node.stage is not Stage.RUN:
            return None
        fused = _fused_into_product(node, args, private_operands(module, node, args))
        return _on_its_own(node, args, by_head) if fused is None else fused

    return rule


def _fused_into_product(node: Node, args: Args, private: set[Node]) -> Node | None:
    """oneDNN can apply one more step to a product's sums, if nothing else reads them as they were."""
    match node.op, args:
        case ops.gelu, (Node(kernels.fused_conv, (*conv, None)) as sums,) if sums in private:
            return kernels.fused_conv(*conv, "gelu")
        case ops.clamp, (Node(kernels.fused_linear, (*layer, None, _, _)) as sums, low, high) if sums in private:
            return kernels.fused_linear(*layer, "clamp", low, high) if _are_scalars(low, high) else None
        case activation, (Node(kernels.fused_linear, (*layer, None, _, _)) as sums,) if sums in private:
            return kernels.fused_linear(*layer, activation.name) if activation.name in onednn.EPILOGUES else None
        case ((ops.add | ops.mul), (Node() as left, Node() as right)) if left.fact == right.fact:
            for sums, other in ((right, left), (left, right)):
                match sums:
                    case Node(kernels.fused_linear, (*layer, None, _, _)) if sums in private:
                        return kernels.linear_with(*layer, node.op.name, other)
    return None


def _on_its_own(node: Node, args: Args, by_head: bool) -> Node | None:
    match node.op, args:
        case ops.linear, (x, weight, bias):
            return kernels.fused_linear(x, kernels.pack(weight), bias)
        case ops.strided_conv, _:
            return kernels.fused_conv(*args)
        case ops.clamp, (x, low, high) if _are_scalars(low, high):
            return kernels.scalar_clamp(x, low, high)
        case ops.gelu_tanh, (x,) if x.width % kernels.LANES == 0:
            return kernels.lone_gelu_tanh(x)
        case ops.rotate, (x, cos, sin) if cos.width < 2 * kernels.LANES:
            return kernels.whole_rotate(x, cos, sin)
        case ops.rms_norm, _:
            return kernels.lean_rms_norm(*args)
        case ops.attention, _ if by_head:
            return attention_by_head(*args)
    return None


def _are_scalars(*bounds: object) -> bool:
    return all(isinstance(bound, Node) and not bound.shape for bound in bounds)
