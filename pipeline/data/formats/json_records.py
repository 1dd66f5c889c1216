"""Streams the records of JSON and JSON Lines. People mix up the two extensions, so the content decides."""

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from pipeline.data.formats.json_values import TOO_DEEP, TOO_LONG, read_values
from pipeline.data.records import MAX_NESTING, MAX_RECORD_CHARS, JsonNumber, Record
from pipeline.errors import MalformedError


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        twice = next(key for key, following in itertools.pairwise(keys) if key == following)
        raise MalformedError(f"the key '{twice}' appears twice in one object")
    return record


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=JsonNumber, parse_constant=lambda _: None, strict=False
)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return False
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    return bool(level)


def _parse_line(line: str) -> Any:
    if len(line) > MAX_RECORD_CHARS:
        return MalformedError(TOO_LONG)
    try:
        value, end = _DECODER.raw_decode(line, 0 if line[0] == "{" else len(line) - len(line.lstrip()))
    except json.JSONDecodeError as error:
        found = line[error.pos : error.pos + 20].partition("\n")[0]
        return MalformedError(f"not valid JSON: {error.msg}, found {repr(found) if found else 'the end of the line'}")
    except RecursionError:
        return MalformedError(TOO_DEEP)
    except (MalformedError, ValueError) as error:  # The second is a number with thousands of digits.
        return MalformedError(str(error))
    if line[end:].strip():
        return MalformedError(f"unexpected text after the JSON value (column {end + 1})")
    # Searching is many times as fast as counting.
    is_flat = line.find("[") < 0 and line.rfind("{") <= 0
    may_be_deep = not is_flat and line.count("[") + line.count("{") > MAX_NESTING
    return MalformedError(TOO_DEEP) if may_be_deep and _is_too_deep(value) else value


def _read_lines(lines: Iterator[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line and not line.isspace():
            yield Record(f":{number}", _parse_line(line))
        while len(line) > MAX_RECORD_CHARS and not line.endswith("\n"):
            line = next(lines, "")  # noqa: PLW2901


def _is_json_lines(filled: list[str], holds_records: Callable[[str, Any], bool], *, expect_lines: bool) -> bool:
    """Whether a file is JSON Lines. `filled` are its first two lines that are not blank."""
    if not expect_lines:
        return not filled or (len(filled) == 2 and not isinstance(_parse_line(filled[0]), MalformedError))
    if not filled:
        return True
    start = filled[0].strip()
    values = [value for value in map(_parse_line, filled) if not isinstance(value, MalformedError)]
    if len(filled) == 2:
        return start not in ("[", "{") and (bool(values) or start[0] != "[")
    if values and isinstance(values[0], dict):
        return not any(
            isinstance(items, list) and items and holds_records(key, None) for key, items in values[0].items()
        )
    return start[0] != "[" or '"role"' in start[:20]


def read_json(
    lines: Iterator[str],
    name: str,
    holds_records: Callable[[str, Any], bool],
    on_unused_key: Callable[[str, Any], None],
    *,
    expect_lines: bool,
) -> Iterator[Record]:
    """`expect_lines` says that the extension is that of JSON Lines. The two callbacks are those of `read_values`."""
    head, filled = [], []
    for line in lines:
        head.append(line)
        if line.strip():
            filled.append(line)
        if len(filled) == 2 or len(line) > MAX_RECORD_CHARS:
            break
    every_line = itertools.chain(head, lines)
    if _is_json_lines(filled, holds_records, expect_lines=expect_lines):
        return _read_lines(every_line)
    return read_values(every_line, name, holds_records, on_unused_key)
