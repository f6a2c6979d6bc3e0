"""Help with a mistyped name."""

from collections.abc import Iterable
from difflib import get_close_matches


def suggestion(typed: str, known: Iterable[str]) -> str:
    """Words to follow the name in an error, or none if nothing is close."""
    return "".join(f" (did you mean {close}?)" for close in get_close_matches(typed, list(known), n=1))
