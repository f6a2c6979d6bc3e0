"""A module as text."""

from collections.abc import Mapping, Sequence

from mmproj.hir.facts import Dim
from mmproj.hir.node import Node


def listing(nodes: Sequence[Node], outputs: Mapping[str, Node]) -> str:
    """One line a node: its stage, its fact, its op and arguments, and the guards that it waits for."""
    names = {node: f"%{number}" for number, node in enumerate(nodes)}

    def extent(dim: int | Dim) -> str:
        if isinstance(dim, Dim) and dim.lengths in names:
            return repr(dim).replace("total", f"sum({names[dim.lengths]})")
        return repr(dim)

    def line(node: Node) -> str:
        fact = f"{str(node.dtype).removeprefix('torch.')}[{', '.join(map(extent, node.shape))}]"
        args = ", ".join(names[arg] if isinstance(arg, Node) else repr(arg) for arg in node.args)
        controls = "".join(f" after {names[guard]}" for guard in node.controls)
        return f"{node.stage.name.lower():<12} {names[node]}: {fact} = {node.op.name}({args}){controls}"

    return "\n".join([*map(line, nodes), *(f"{'output':<12} {name} = {names[node]}" for name, node in outputs.items())])
