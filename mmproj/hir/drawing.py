"""A module's run nodes as SVG, from top to bottom, with repeated blocks folded."""

from collections.abc import Hashable, Sequence
from html import escape
from typing import NamedTuple

from mmproj.hir import ops
from mmproj.hir.node import Node, Source, schedule

_ROW, _LEFT, _WIDTH = 26, 90, 640
_SHORTEST_BLOCK = 4


class Repeat(NamedTuple):
    start: int
    length: int
    times: int


def folded(items: Sequence[Hashable]) -> list[Repeat]:
    """The sequence as stretches. At each place, the immediate repeat that covers most is taken."""
    stretches, start = [], 0
    while start < len(items):
        best = Repeat(start, 1, 1)
        for length in range(_SHORTEST_BLOCK, (len(items) - start) // 2 + 1):
            block, times = items[start : start + length], 1
            while items[start + times * length : start + (times + 1) * length] == block:
                times += 1
            if (times - 1) * length > (best.times - 1) * best.length:
                best = Repeat(start, length, times)
        stretches.append(best)
        start += best.length * best.times
    return stretches


def own_weight(node: Node) -> str:
    """The name of the first weight that a node reads other than through its activations, if any."""
    static = [arg for arg in node.inputs if Source.MEDIA not in arg.sources]
    return next((each.key for each in schedule(static) if each.op is ops.weight), "")


def svg(nodes: Sequence[Node]) -> str:
    """Reshapes, casts and marks are left out. Arcs on the left join a node to inputs that are not just above it."""
    quiet = (ops.reshape, ops.cast, ops.narrow, ops.delicate)
    shown = [node for node in nodes if Source.MEDIA in node.sources and node.op not in quiet]
    rows: dict[Node, int] = {}
    shapes, count = [], 0
    for start, length, times in folded([(node.op, node.shape[1:], bool(own_weight(node))) for node in shown]):
        # Whatever reads a block's last repeat is drawn as reading the one that is shown.
        rows |= {node: count + at % length for at, node in enumerate(shown[start : start + length * times])}
        if times > 1:
            top = count * _ROW + 1
            shapes.append(
                f'<rect x="{_LEFT - 5}" y="{top}" width="{_WIDTH + 55}" height="{length * _ROW - 2}" rx="6" '
                f'fill="#fdf3d8"/><text x="{_LEFT + _WIDTH + 8}" y="{top + 17}" font-weight="bold">x {times}</text>'
            )
        for node in shown[start : start + length]:
            reads = schedule(node.inputs, stop=lambda each: each.op not in quiet)
            shapes += [_edge(rows[each], rows[node]) for each in reads if each in rows] + [_box(node, rows[node])]
        count += length
    size = f'width="{_LEFT + _WIDTH + 55}" height="{count * _ROW}"'
    style = 'font-family="monospace" font-size="11" style="background:white"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>{"".join(shapes)}</svg>'


def _box(node: Node, row: int) -> str:
    top, fill = row * _ROW + 4, "#cfe3f7" if node.op.cost(*node.args) else "#eeeeee"
    texts = ((6, node.op.name), (116, repr(node.fact)), (290, own_weight(node).removesuffix(".weight")[-52:]))
    labels = "".join(f'<text x="{_LEFT + x}" y="{top + 13}">{escape(text)}</text>' for x, text in texts)
    return f'<rect x="{_LEFT}" y="{top}" width="{_WIDTH}" height="18" rx="4" fill="{fill}"/>{labels}'


def _edge(source: int, target: int) -> str:
    top, bottom = source * _ROW + 13, target * _ROW + 13
    bow = _LEFT - min(14 + 9 * (target - source), 110)
    path = (
        f"M{_LEFT + 20} {top + 9}V{bottom - 9}"
        if target == source + 1
        else f"M{_LEFT} {top}C{bow} {top} {bow} {bottom} {_LEFT} {bottom}"
    )
    return f'<path d="{path}" fill="none" stroke="#667"/>'
