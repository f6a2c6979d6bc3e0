"""A caller's nested values as plain dicts and lists, so that no text or medium hides in another kind of container."""

from collections.abc import Callable, Mapping
from datetime import date
from numbers import Number
from typing import Any
from uuid import UUID

import numpy as np

from mmproj.errors import PromptError
from mmproj.plumbing.files import DEEPEST

_SCALAR = str | int | float | None


def repacked(value: Any, leaf: Callable[[Any], Any] = lambda value: value, depth: int = 0) -> Any:
    """A copy in which pandas' arrays of objects are lists, and pydantic models, such as OpenAI's messages, are dicts.

    `leaf` is applied to what is neither a container nor one of JSON's values, such as a picture.
    """
    if isinstance(value, _SCALAR):
        return value
    if depth > DEEPEST:
        raise PromptError("lists or dicts are nested too deeply")
    if isinstance(value, np.ndarray) and value.dtype.kind in "OU" and value.ndim:
        value = value.tolist()
    elif hasattr(type(value), "model_dump"):
        value = value.model_dump()
    if isinstance(value, Mapping):
        return {key: repacked(each, leaf, depth + 1) for key, each in value.items()}
    if isinstance(value, list) or type(value) is tuple:  # a named tuple would lose its names
        parts = [repacked(each, leaf, depth + 1) for each in value]
        return parts if isinstance(value, list) else tuple(parts)
    return leaf(value)


def for_template(value: Any, name: str) -> Any:
    """A template can write out any object's text, but only that in dicts and lists can be made safe first."""

    def checked(leaf: Any) -> Any:
        if hasattr(leaf, "tolist"):  # an array, a tensor or a Series, or one of their numbers
            return repacked(leaf.tolist(), checked)
        if isinstance(leaf, Number | date | UUID):
            return leaf
        if callable(leaf) and name == "tools":
            raise PromptError("tools must be JSON schemas; transformers.utils.get_json_schema makes one of a function")
        raise PromptError(f"{name} must hold only dicts, lists, text and numbers, not a {type(leaf).__name__}")

    return repacked(value, checked)
