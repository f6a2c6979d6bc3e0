"""The rows of a JSON file, one at a time.

The `datasets` library would hold an array whole, and refuse a column that starts late. Streaming parsers refuse the NaN
and the long integers that Python writes. So the text is cut into rows here, and `json` reads each.
"""

import gzip
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from mmproj.errors import MediaError
from mmproj.plumbing.files import parse_json

_CHUNK = 1 << 16
_LONGEST_WORD = len("-Infinity")
_SPANS_LINES = re.compile(r"\s*(\[|\{\s*\n)")
"""An array, or objects that are indented, as jq writes them."""
_GAP = re.compile(r"[\s,\ufeff]*")


def json_rows(path: Path) -> Iterator[dict[str, Any] | MediaError]:
    """An error stands in the place of a bad row. It raises ValueError if the next row cannot be found."""
    with path.open("rb") as raw, gzip.open(raw) if path.suffix.lower() == ".gz" else raw as file:
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        spans_lines = _SPANS_LINES.match(text.read(4096))
        text.seek(0)
        for line, row in _values(text) if spans_lines else enumerate(text, 1):
            if row.strip():
                yield _parsed(line, row)


def _parsed(line: int, row: str) -> dict[str, Any] | MediaError:
    try:
        value = parse_json(row.encode())
    except ValueError as error:
        return MediaError(f"line {line} is not JSON in UTF-8: {getattr(error, 'msg', error)}")
    return value if isinstance(value, dict) else MediaError(f"it is not a JSON object, but {str(value)[:50]!r}")


def _values(text: TextIO) -> Iterator[tuple[int, str]]:
    """The first line and the text of each value, whether it stands alone or in an array."""
    decoder, held, start, line, in_array = json.JSONDecoder(), "", 0, 1, False
    while True:
        if gap := _GAP.match(held, start):
            start, line = gap.end(), line + gap[0].count("\n")
        if held.startswith("]" if in_array else "[", start):
            start, in_array = start + 1, not in_array
            continue
        try:
            row = held[start : decoder.raw_decode(held, start)[1]]
        except RecursionError as error:
            raise ValueError(f"line {line} is nested too deeply") from error
        except json.JSONDecodeError as error:
            may_go_on = error.msg.startswith("Unterminated") or error.pos >= len(held) - _LONGEST_WORD
            if may_go_on and (more := text.read(max(_CHUNK, len(held) - start))):
                held, start = held[start:] + more, 0
                continue
            if start == len(held) and not in_array:
                return
            line += held.count("\n", start, error.pos)
            found = repr(held[error.pos : error.pos + 20]) if error.pos < len(held) else "its end"
            raise ValueError(f"line {line} is not JSON, at {found}: {error.msg}") from error
        yield line, row
        start, line = start + len(row), line + row.count("\n")
