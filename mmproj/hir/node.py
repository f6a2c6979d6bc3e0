"""Ops, and the immutable, interned nodes that apply them."""

from __future__ import annotations

import enum
import inspect
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import torch

from mmproj.errors import GraphError
from mmproj.hir.facts import Dim, Fact, Shape, static

Args = tuple[Any, ...]


class Source(enum.Flag):
    """What a value depends on, besides constants."""

    NONE = 0
    WEIGHTS = enum.auto()
    SIZES = enum.auto()
    MEDIA = enum.auto()


class Stage(enum.Enum):
    """When a node is computed."""

    INITIALIZING = "once, at binding"
    LAYOUT = "on the host, once for each set of sizes"
    RUN = "on the device, in every run"


class Reach(NamedTuple):
    """How many rows before and after its own an output row reads."""

    back: int = 0
    ahead: int = 0


def row_by_row(*args: Any) -> Reach:
    """The reach of an op whose every row comes from the same row of its inputs."""
    return Reach()


class Pairs(NamedTuple):
    """The cost of attention: `flops` for each column, and for each pair of a query and a key in one segment."""

    flops: int
    queries: Node
    keys: Node


OPS: dict[str, Op] = {}


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """An operation's whole meaning. Calling it adds a node.

    `run` takes tensors; `fact`, `cost` and `reach` take the same arguments with nodes in their place.
    """

    name: str
    run: Callable[..., torch.Tensor]
    fact: Callable[..., Fact]
    cost: Callable[..., int | Pairs] = lambda *args: 0
    """FLOPs of matrix products for each output element."""
    reach: Callable[..., Reach | None] = lambda *args: None
    """None if a row may depend on its whole item, which is assumed of an op that does not say."""
    host: tuple[str, ...] = ()
    """Parameters that steer a loop, and so stay on the host."""
    kernel: bool = False
    """Whether `run` is tuned by hand, so that a compiler must call it as it is."""
    stands_for: Op | None = None
    """For a kernel, the plain op that has the same arguments and the same meaning."""
    source: Source = Source.NONE

    def __post_init__(self) -> None:
        names = (each.replace(annotation=each.empty) for each in self.signature.parameters.values())
        vars(self)["__doc__"] = f"{self.name}({', '.join(map(str, names))})\n\n{inspect.getdoc(self.run) or ''}"
        if OPS.setdefault(self.name, self) is not self:
            raise GraphError(f"there is already an op named {self.name!r}, and saved graphs know ops by name")

    def __reduce__(self) -> tuple[Any, ...]:
        return op_named, (self.name,)

    @cached_property
    def signature(self) -> inspect.Signature:
        """That of its torch function, which names its arguments."""
        return inspect.signature(self.run)

    @cached_property
    def host_positions(self) -> frozenset[int]:
        """Which of its arguments it reads on the host, by their place."""
        return frozenset(list(self.signature.parameters).index(name) for name in self.host)

    def __call__(self, *args: Any, **named: Any) -> Node:
        bound = self.signature.bind(*args, **named)
        bound.apply_defaults()
        return Node.of(self, bound.args)

    def __repr__(self) -> str:
        return self.name


def op_named(name: str) -> Op:
    """The op that a saved graph means."""
    if name not in OPS:
        raise GraphError(f"it uses the op {name!r}, which this mmproj lacks; upgrade mmproj, or define that op first")
    return OPS[name]


def op(fact: Callable[..., Fact], **traits: Any) -> Callable[[Callable[..., torch.Tensor]], Op]:
    """A decorator that defines an op from its torch function, whose name and docstring it takes."""
    return lambda run: Op(run.__name__, run, fact, **traits)


def kernel_for(plain: Op, **traits: Any) -> Callable[[Callable[..., torch.Tensor]], Op]:
    """Define a tuned way to compute an op."""
    return op(plain.fact, cost=plain.cost, reach=plain.reach, kernel=True, stands_for=plain, **traits)


def _operator(name: str, reflected: bool = False) -> Callable[[Node, Node | float], Node]:
    return lambda a, b: OPS[name](b, a) if reflected else OPS[name](a, b)


_interned: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
_interning = threading.Lock()


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One value of a graph. Equal computations are the same object, so no pass looks for duplicates.

    Arithmetic on nodes adds nodes. A rule names what it looks for in a pattern, as in
    `case Node(ops.gelu, (Node(ops.linear, (x, weight, bias)),))`.
    """

    op: Op
    args: Args
    controls: tuple[Node, ...]
    """Guards that must pass before this node is computed."""
    fact: Fact
    sources: Source
    guards: tuple[Node, ...]
    """The controls of this node and of everything that it reads."""

    @staticmethod
    def of(op: Op, args: Args, controls: tuple[Node, ...] = ()) -> Node:
        # Types tell 1 from 1.0. Ids keep the table from holding nodes alive; a live node holds its own inputs.
        """The one node of this op, arguments and guards. Raises GraphError if they break the op's rule."""
        key = (op, *((type(arg), id(arg) if isinstance(arg, Node) else arg) for arg in (*args, None, *controls)))
        if (known := _interned.get(key)) is not None:
            return known
        inputs = [arg for arg in args if isinstance(arg, Node)]
        sources = op.source
        for node in (*inputs, *controls):
            sources |= node.sources
        try:
            fact = op.fact(*args)
        except GraphError as error:
            given = ", ".join(repr(arg.fact if isinstance(arg, Node) else arg) for arg in args)
            raise GraphError(f"{op.name}({given}): {error}") from None
        if not sources:
            fact = replace(fact, value=op.run(*(arg.fact.value if isinstance(arg, Node) else arg for arg in args)))
        guards = tuple(dict.fromkeys([*(guard for node in inputs for guard in node.guards), *controls]))
        with _interning:
            return _interned.setdefault(key, Node(op, args, controls, fact, sources, guards))

    def after(self, *guards: Node) -> Node:
        """This value, computed only once the guards have passed."""
        new = tuple(guard for guard in guards if guard not in self.guards)
        return Node.of(self.op, self.args, self.controls + new) if new else self

    def operand(self, name: str) -> Any:
        """An argument, by the name of its parameter."""
        return self.args[list(self.op.signature.parameters).index(name)]

    @cached_property
    def key(self) -> str:
        """The name under which a weight, or an input of the caller's, is given."""
        return self.operand("name")

    @property
    def inputs(self) -> tuple[Node, ...]:
        """The nodes among its arguments, and its guards."""
        return tuple(arg for arg in self.args if isinstance(arg, Node))

    @property
    def stage(self) -> Stage:
        """When it runs: once, for each set of sizes, or for each call."""
        if self.sources in Source.WEIGHTS:
            return Stage.INITIALIZING
        # A lookup of weights by position counts as a run: its index is far smaller to upload than its result.
        return Stage.LAYOUT if self.sources == Source.SIZES else Stage.RUN

    @property
    def dtype(self) -> torch.dtype:
        """That of its value."""
        return self.fact.dtype

    @property
    def shape(self) -> Shape:
        """That of its value. Only the first axis may be symbolic."""
        return self.fact.shape

    @property
    def row_bytes(self) -> int:
        """The bytes of one row along the first axis."""
        return math.prod(map(static, self.shape[1:])) * self.dtype.itemsize

    @property
    def width(self) -> int:
        """The length of its last axis."""
        return self.extent(-1)

    def extent(self, axis: int) -> int:
        """The length of an axis that is fixed."""
        return static(self.shape[axis])

    @property
    def lengths(self) -> Node:
        """How many rows of this value belong to each item."""
        rows = self.shape[0]
        if not isinstance(rows, Dim) or rows.lengths is None:
            raise GraphError(f"{self} is not packed by item")
        return rows.lengths if rows.factor == 1 else rows.lengths * rows.factor

    def reshape(self, *shape: int) -> Node:
        """With this shape, in which -1 stands for the packed axis."""
        return OPS["reshape"](self, shape)

    def permute(self, *axes: int) -> Node:
        """With its axes in this order."""
        return OPS["permute"](self, axes)

    def to(self, dtype: torch.dtype) -> Node:
        """In another dtype."""
        return OPS["cast"](self, dtype)

    def __repr__(self) -> str:
        return f"<{self.op.name}: {self.fact}>"

    def __bool__(self) -> NoReturn:
        raise GraphError(f"{self} has no value yet, so Python cannot branch on it; use a guard, or ops.clamp")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float):
            raise GraphError(f"{self} has no value yet to compare with {other}; ops.eq makes a node that does")
        return self is other

    def __reduce__(self) -> tuple[Any, ...]:
        """As a flat list, since a graph is far deeper than pickle can recurse."""
        places = {node: _Place(number) for number, node in enumerate(schedule([self]))}

        def placed(args: Args) -> Args:
            return tuple(places[arg] if isinstance(arg, Node) else arg for arg in args)

        return _rebuilt, ([(node.op, placed(node.args), placed(node.controls)) for node in places],)

    __hash__ = object.__hash__
    __add__, __radd__ = _operator("add"), _operator("add")
    __mul__, __rmul__ = _operator("mul"), _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", reflected=True)
    __floordiv__, __mod__ = _operator("floordiv"), _operator("mod")
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)


class _Place(int):
    """A node's place in a pickled list."""


def _rebuilt(steps: list[tuple[Op, Args, Args]]) -> Node:
    nodes: list[Node] = []
    for op, *lists in steps:
        args, controls = (tuple(nodes[arg] if isinstance(arg, _Place) else arg for arg in each) for each in lists)
        nodes.append(Node.of(op, args, controls))
    return nodes[-1]


def schedule(targets: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """The targets and all that they need, each after its controls and inputs. Nothing behind a `stop` is listed."""
    done: dict[Node, None] = {}
    pending = [(node, False) for node in reversed(list(targets))]
    while pending:
        node, expanded = pending.pop()
        if node in done:
            continue
        if expanded or stop(node):
            done[node] = None
        else:
            pending += [(node, True), *((before, False) for before in reversed(node.controls + node.inputs))]
    return list(done)


def evaluate(targets: Iterable[Node], feed: Callable[[Node], torch.Tensor]) -> list[torch.Tensor]:
    """Compute nodes on the host. `feed` supplies the weights, sizes or media that they read."""
    targets = list(targets)
    values: dict[Node, torch.Tensor] = {}
    for node in schedule(targets, stop=lambda node: not node.sources):
        if node.fact.value is not None:
            values[node] = node.fact.value
        elif node.op.source:
            values[node] = feed(node)
        else:
            values[node] = node.op.run(*(values[arg] if isinstance(arg, Node) else arg for arg in node.args))
    return [values[node] for node in targets]
