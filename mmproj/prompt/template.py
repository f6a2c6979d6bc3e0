"""A checkpoint's chat template, rendered in Jinja's sandbox with the names that templates are written to expect."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from mmproj.checkpoint import Checkpoint
from mmproj.errors import PromptError
from mmproj.prompt.vocabulary import BREAK, SPELT_BREAK

Plain = Sequence[Mapping[str, Any]]
"""Messages whose media parts hold only their type."""

_NOTE = "mmproj_note"
_GENERATION = -1


def _note(loop: int, value: nodes.Expr) -> nodes.Stmt:
    """A call that writes nothing. It tells `render` that a loop has reached this value."""
    return nodes.ExprStmt(nodes.Call(nodes.Name(_NOTE, "load"), [nodes.Const(loop), value], [], None, None))


class _Generation(Extension):
    """Templates may mark the assistant's words with {% generation %}. It changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return [_note(_GENERATION, nodes.Const(True)), *body, _note(_GENERATION, nodes.Const(None))]


class _NotingLoops(NodeTransformer):
    count = 0

    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        self.generic_visit(loop)
        if not isinstance(loop.target, nodes.Name):
            return [loop]
        self.count += 1
        loop.body.insert(0, _note(self.count, nodes.Name(loop.target.name, "load")))
        return [loop, _note(self.count, nodes.Const(None))]


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class Rendered(NamedTuple):
    text: str
    turns: dict[int, range]
    """For a message, the text that was written while a loop stood at it. None may have, or nothing was written."""
    generated: list[range]
    """What the template marks as the assistant's."""


class Template:
    def __init__(self, source: str) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, ensure_ascii=False, **style: json.dumps(
            value, ensure_ascii=ensure_ascii, **style
        )
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda format: datetime.now().strftime(format)}
        try:
            tree = _NotingLoops().visit(sandbox.parse(source)).set_environment(sandbox).set_lineno(1)
            self.keys = {node.attr for node in tree.find_all(nodes.Getattr)}
            """Every key that it could look up in a message."""
            self.keys |= {node.value for node in tree.find_all(nodes.Const)}
            self.variables = meta.find_undeclared_variables(tree) - {_NOTE}  # last, since it folds constants in place
            self.source, self._compiled = source, sandbox.from_string(tree)
        except TemplateError as error:
            raise PromptError(f"the chat template is not valid Jinja: {error}") from error

    def render(self, messages: Plain, variables: Mapping[str, Any]) -> Rendered:
        numbers, length, pieces = {id(message): number for number, message in enumerate(messages)}, 0, []
        turns, generated, open_loops = dict[int, range](), list[range](), dict[int, tuple[int, int]]()

        def note(loop: int, value: object) -> None:
            number, start = open_loops.pop(loop, (0, length))
            if length > start and loop == _GENERATION:
                generated.append(range(start, length))
            elif length > start:
                turns[number] = range(start, length)
            if id(value) in numbers or (loop == _GENERATION and value):
                open_loops[loop] = numbers.get(id(value), 0), length

        try:
            for piece in self._compiled.generate({**variables, "messages": messages, _NOTE: note}):
                pieces.append(piece.replace(SPELT_BREAK, BREAK))
                length += len(pieces[-1])
        except Exception as error:  # a template can fail in any way that Python can
            raise PromptError(f"the chat template refuses these messages: {error}") from error
        return Rendered("".join(pieces), turns, generated)


compiled = lru_cache(maxsize=16)(Template)


def published_template(checkpoint: Checkpoint) -> str | None:
    if "chat_template.jinja" in checkpoint.files:
        return checkpoint.read_text("chat_template.jinja")
    for file in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        template = checkpoint.read_json(file).get("chat_template") if file in checkpoint.files else None
        if isinstance(template, list):
            template = {named["name"]: named["template"] for named in template}.get("default")
        if template:
            return template
    return None
