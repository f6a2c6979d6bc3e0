"""JSON that the `datasets` library reads back exactly.

Its parser rounds twice, and so reads 0.57 as 0.5700000000000001. Another spelling of it comes out right.
"""

import json
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from mmproj.jobs.tables import library

_STRING_OR_FLOAT = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|(-?\d+[.e][\de+-]+)')
_MOST_DIGITS = 18
"""Before the point. The parser holds them in 64 bits."""


def is_read_back(text: str, value: Any) -> bool:
    return bool(library().Json().decode_example(text) == value)


def exact_json(value: Any) -> str:
    return _STRING_OR_FLOAT.sub(
        lambda found: _spelt(found[1]) if found[1] else found[0], json.dumps(value, default=str)
    )


def _spelt(number: str) -> str:
    """The very smallest floats have no such spelling, and become text."""
    return next((each for each in _spellings(number) if is_read_back(each, float(number))), f'"{number}"')


def _spellings(number: str) -> Iterator[str]:
    yield number
    exact = Decimal(float(number))
    for exponent in range(exact.adjusted() + 1 - _MOST_DIGITS, exact.adjusted() + 1):
        near = float(exact.scaleb(-exponent))
        yield from (f"{near + step * math.ulp(near):.15f}e{exponent}" for step in (0, 1, -1))
