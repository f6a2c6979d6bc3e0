"""A checkpoint's chat template, rendered in Jinja's sandbox with the names that templates are written to expect."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mmproj.checkpoint import Checkpoint
from mmproj.errors import PromptError


class _Generation(Extension):
    """Templates may mark the assistant's words with {% generation %}. It changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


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


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def compiled(template: str) -> Callable[..., str]:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, ensure_ascii=False, **style: json.dumps(
        value, ensure_ascii=ensure_ascii, **style
    )
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda format: datetime.now().strftime(format)}
    try:
        parsed = sandbox.from_string(template)
    except TemplateError as error:
        raise PromptError(f"the chat template is not valid Jinja: {error}") from error

    def render(**variables: Any) -> str:
        try:
            return parsed.render(variables)
        except (TemplateError, TypeError, ValueError) as error:
            raise PromptError(f"the chat template refuses these messages: {error}") from error

    return render
