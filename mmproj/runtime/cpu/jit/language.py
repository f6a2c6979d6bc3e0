"""The language of kernels: values, variables and loops.

A kernel is a Python function that runs once, while it is compiled. Arithmetic on a `Value` computes nothing then: it
writes a line of LLVM's IR. So `for i in loop(n)` is a loop in the machine code, and `for i in range(4)` is unrolled.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from mmproj.runtime.cpu.jit import instructions


@dataclass
class Program:
    """The IR of one function, as far as it is written."""

    slots: list[str] = field(default_factory=list)
    """The variables. LLVM keeps one in a register only if the function declares it first of all."""
    lines: list[str] = field(default_factory=list)
    declarations: dict[str, str] = field(default_factory=dict)
    names: Iterator[str] = field(default_factory=lambda: (f"v{number}" for number in count()))

    def text(self, signature: str) -> str:
        body = *self.slots, *self.lines, "ret void"
        return "\n".join([*self.declarations.values(), f"define void {signature} nounwind {{", *body, "}"])


program = ContextVar[Program]("program")


class Type(NamedTuple):
    element: str
    lanes: int = 0
    """0 for a scalar."""

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element


INDEX, POINTER = Type("i64"), Type("ptr")


def vector(element: str = "float") -> Type:
    """The type of a whole register of 32-bit lanes, or of as many lanes of a narrower element."""
    return Type(element, instructions.current().lanes)


def _operator(on_integers: str, on_floats: str = "", reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(a: Value, b: Operand) -> Value:
        left, right = alike(b, a) if reflected else alike(a, b)
        name = on_floats if left.type.element == "float" else on_integers
        return emit(Type("i1", left.type.lanes) if "cmp" in name else left.type, f"{name} {left}, {right.name}")

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a vector. A number or a scalar that meets a vector is repeated in each lane."""

    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is compiled; use `when` or `where`")

    def cast(self, how: str, to: Type) -> Value:
        """`how` is one of LLVM's conversions."""
        return emit(to, f"{how} {self} to {to}")

    def bits_as(self, element: str) -> Value:
        """The same bits, as "float" or as "i32"."""
        return self.cast("bitcast", Type(element, self.type.lanes))

    def __abs__(self) -> Value:
        return (self.bits_as("i32") & 0x7FFFFFFF).bits_as("float")

    # "contract" lets LLVM join a product and a sum in one instruction. It may reorder nothing.
    __add__ = __radd__ = _operator("add", "fadd contract")
    __mul__ = __rmul__ = _operator("mul", "fmul contract")
    __sub__, __rsub__ = _operator("sub", "fsub contract"), _operator("sub", "fsub contract", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __lshift__, __rshift__ = _operator("and"), _operator("or"), _operator("shl"), _operator("lshr")
    __lt__, __gt__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sgt", "fcmp ogt")
    __ge__, differs_from = _operator("icmp sge", "fcmp oge"), _operator("icmp ne")


Operand = Value | float


def write(line: str) -> None:
    program.get().lines.append(line)


def emit(type: Type, instruction: str) -> Value:
    result = Value(type, f"%{next(program.get().names)}")
    write(f"{result.name} = {instruction}")
    return result


def call(result: Type | None, intrinsic: str, *args: Value) -> Value:
    """Call one of LLVM's intrinsics. Where it gives nothing, the value that is returned must not be used."""
    parameters = ", ".join(str(arg.type) for arg in args)
    program.get().declarations[intrinsic] = f"declare {result or 'void'} @{intrinsic}({parameters})"
    instruction = f"call {result or 'void'} @{intrinsic}({', '.join(map(str, args))})"
    if result:
        return emit(result, instruction)
    write(instruction)
    return Value(Type("void"), "")


def _literal(number: float, element: str) -> str:
    if element != "float":
        return str(int(number))
    # LLVM takes a float as the bits of the double that equals it.
    (rounded,) = struct.unpack("f", struct.pack("f", number))
    return f"0x{struct.pack('>d', rounded).hex()}"


def constant(type: Type, numbers: float | Sequence[float]) -> Value:
    """One number for all lanes, or one for each."""
    if isinstance(numbers, Sequence):
        return Value(type, f"<{', '.join(f'{type.element} {_literal(each, type.element)}' for each in numbers)}>")
    literal = _literal(numbers, type.element)
    return Value(type, f"splat ({type.element} {literal})" if type.lanes else literal)


def as_type(type: Type, x: Operand) -> Value:
    if not isinstance(x, Value):
        return constant(type, x)
    if x.type.lanes or not type.lanes:
        return x
    return shuffle([0] * type.lanes, emit(type, f"insertelement {type} poison, {x}, i32 0"))


def alike(*operands: Operand) -> list[Value]:
    """The operands in one type. Numbers alone are indices."""
    type = max((x.type for x in operands if isinstance(x, Value)), key=lambda type: type.lanes, default=INDEX)
    return [as_type(type, x) for x in operands]


def shuffle(places: Sequence[int], a: Value, b: Value | None = None) -> Value:
    """The lanes at these places of a, with b's numbered on after them."""
    order = constant(Type("i32", len(places)), places)
    return emit(Type(a.type.element, len(places)), f"shufflevector {a}, {a if b is None else b}, {order}")


def swapped(x: Value, distance: int) -> Value:
    """Each lane changes places with the one this far away, which is a power of 2."""
    return shuffle([lane ^ distance for lane in range(x.type.lanes)], x)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    a, b = alike(a, b)
    return emit(a.type, f"select {condition}, {a}, {b}")


def at_least(x: Value, bound: Operand) -> Value:
    """A NaN in x stays."""
    return where(x < bound, bound, x)


def at_most(x: Value, bound: Operand) -> Value:
    """A NaN in x stays."""
    return where(x > bound, bound, x)


def round_up(count: Value, unit: int) -> Value:
    return (count + (unit - 1)) // unit * unit


def across_lanes(join: Callable[[Value, Value], Value], x: Value) -> Value:
    """The sum of x's lanes, or whatever else `join` makes of them, in every lane."""
    for step in range(x.type.lanes.bit_length() - 1):
        x = join(x, swapped(x, 1 << step))
    return x


class Variable:
    """What a loop carries from one round to the next."""

    def __init__(self, initial: Value) -> None:
        self._type, self._slot = initial.type, f"%{next(program.get().names)}"
        program.get().slots.append(f"{self._slot} = alloca {initial.type}")
        self.value = initial

    @property
    def value(self) -> Value:
        return emit(self._type, f"load {self._type}, ptr {self._slot}")

    @value.setter
    def value(self, new: Value) -> None:
        write(f"store {new}, ptr {self._slot}")


def _branch(condition: Value, if_so: str, if_not: str, go_on_at: str, odds: int = 1) -> None:
    weights = f'!prof !{{!"branch_weights", i32 {odds}, i32 1}}'
    write(f"br {condition}, label %{if_so}, label %{if_not}, {weights}\n{go_on_at}:")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """The body runs only if the condition holds."""
    body, after = next(program.get().names), next(program.get().names)
    _branch(condition, body, after, go_on_at=body)
    yield
    write(f"br label %{after}\n{after}:")


def repeat(index: Variable, stop: Value | int, rounds: int = 8) -> Iterator[None]:
    """`for _ in repeat(index, stop)` is a loop that goes on while the index is below `stop`."""
    body, after = next(program.get().names), next(program.get().names)
    _branch(index.value < stop, body, after, go_on_at=body, odds=rounds)
    yield
    _branch(index.value < stop, body, after, go_on_at=after, odds=rounds)


def loop(stop: Value | int, step: Value | int = 1, start: Value | int = 0, rounds: int = 8) -> Iterator[Value]:
    """Like `range`, in the machine code. `rounds` is a guess at its length: the busiest loops get the registers."""
    index = Variable(as_type(INDEX, start))
    for _ in repeat(index, stop, rounds):
        yield (now := index.value)
        index.value = now + step
