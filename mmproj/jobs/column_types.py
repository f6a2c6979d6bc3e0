"""Arrow's types for columns that state none, and values in the form that those types keep."""

from functools import reduce
from types import NoneType
from typing import Any

from mmproj.jobs.exact_json import exact_json
from mmproj.jobs.tables import library
from mmproj.prompt.parts import is_missing
from mmproj.store.keys import key_text

type Kind = type | list[Kind] | dict[str, Kind]
"""The shape that some values share, such as `[float]` or `{"width": int}`. Those that share none are `object`."""


class _Long:
    """The kind of an integer that a float cannot hold."""


_SCALARS = {NoneType: "null", bool: "bool", int: "int64", float: "float64", str: "string", bytes: "binary"}
_SCALARS |= {_Long: "int64"}
_MOST_FIELDS, _DEEPEST = 64, 8
"""Arrow gives each field a column of its own, and limits their depth."""


def kind_of(value: Any, depth: int = 0) -> Kind:
    """That of a `plain` value."""
    if is_missing(value):
        return NoneType
    if isinstance(value, list) and depth < _DEEPEST:
        return [reduce(common, [kind_of(each, depth + 1) for each in value or [None]])]
    if isinstance(value, dict) and depth < _DEEPEST and 0 < len(value) <= _MOST_FIELDS and "".join(value).isprintable():
        return {key: kind_of(each, depth + 1) for key, each in value.items()}
    if isinstance(value, int) and value.bit_length() > 53:
        return _Long if value.bit_length() < 64 else object
    return type(value) if type(value) in _SCALARS else object


def common(a: Kind, b: Kind) -> Kind:
    if a == b or NoneType in (a, b):
        return b if a is NoneType else a
    if isinstance(a, list) and isinstance(b, list):
        return [common(a[0], b[0])]
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        return {key: common(a[key], b[key]) for key in a}
    wider = b if a is int else a if b is int else object
    return wider if wider in (float, _Long) else object


def feature_of(kind: Kind) -> Any:
    if isinstance(kind, list):
        return library().List(feature_of(kind[0]))
    if isinstance(kind, dict):
        return {key: feature_of(each) for key, each in kind.items()}
    return library().Value(_SCALARS[kind]) if kind in _SCALARS else library().Json()


def plain(value: Any) -> Any:
    """Arrays become lists. What Arrow cannot hold becomes text: a lone surrogate, or an integer past 64 bits."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, dict):
        return {key_text(key): plain(each) for key, each in value.items()}
    is_text = isinstance(value, str) or (isinstance(value, int) and not -(2**63) <= value < 2**64)
    return key_text(value) if is_text else value


def stored(value: Any, kind: Kind) -> Any:
    """A `plain` value, as the kind's feature takes it."""
    if is_missing(value):
        return value if kind is float else None
    if isinstance(kind, list):
        return [stored(each, kind[0]) for each in value]
    if isinstance(kind, dict):
        return {key: stored(value[key], each) for key, each in kind.items()}
    if kind is object:
        return exact_json(value)
    return float(value) if kind is float else value
