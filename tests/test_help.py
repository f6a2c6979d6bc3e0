"""`help()` is enough to use any public name."""

import inspect
import pydoc

import pytest

import mmproj
from mmproj import hir, plots, projectors
from mmproj.builders import layers

DOCUMENTED = {f"{home.__name__}.{name}": getattr(home, name) for home in (mmproj, projectors) for name in home.__all__}
DOCUMENTED |= {f"plots.{name}": getattr(plots, name) for name in ("grid", "similarity", "components")}
PARTS = {f"{home.__name__}.{name}": getattr(home, name) for home in (hir, hir.ops, layers) for name in home.__all__}


def own_functions(value):
    members = inspect.getmembers(value) if inspect.isclass(value) else []
    functions = [getattr(each, "fget", getattr(each, "func", each)) for name, each in members if name[0] != "_"]
    return [
        each
        for each in functions
        if inspect.isfunction(each) and each.__module__.startswith("mmproj") and each.__name__ != "<lambda>"
    ]


def test_every_public_name_has_a_docstring():
    named = [each for each in (DOCUMENTED | PARTS).values() if inspect.isclass(each) or inspect.isroutine(each)]
    everything = [*named, *(function for each in named for function in own_functions(each))]
    assert [each.__qualname__ for each in everything if not (each.__doc__ or "").endswith(tuple(".`\n "))] == []


@pytest.mark.parametrize("name", [name for name, value in DOCUMENTED.items() if inspect.isfunction(value)])
def test_a_function_explains_each_argument(name):
    function = DOCUMENTED[name]
    explained = function.__doc__.partition("Args:")[2].partition("\n\n")[0]
    named = {word.strip() for line in explained.splitlines() for word in line.partition(":")[0].split(",")}
    assert inspect.signature(function).parameters.keys() - named == set()


def test_help_shows_an_op():
    text = pydoc.render_doc(hir.ops.frames, renderer=pydoc.plaintext)
    assert "frames(x" in text and "Window t starts at row" in text
