"""Guesses which columns hold the parts of an example, for the `columns:` line that an error proposes."""

import re
from collections.abc import Iterator
from typing import Any

from pipeline.data.schemas.columns import Row
from pipeline.data.schemas.fields import Fields, normalize_key, text_length

_REPLY = re.compile(r"(?:^|[\W_])(?:answer|reply|response|output|target|summary|translation)s?(?:$|[\W_])")
_LABEL = re.compile(
    r"(?:^|[\W_])(?:label|class|category|intent|sentiment|emotion|polarity|rating|stars|score|tag|topic)s?(?:$|[\W_])"
)


def _size(column: str, value: Any) -> int:
    """The number of characters in a column's text. An id or a number counts as 0."""
    if normalize_key(column).endswith("id") or re.fullmatch(r"[-+\d.]+", str(value)):
        return 0
    return text_length(value)


def _sizes(fields: Fields, *, inside_objects: bool) -> Iterator[tuple[str, int]]:
    for column in fields:
        value = fields.peek(normalize_key(column))
        if isinstance(value, dict) and inside_objects:
            inner = _sizes(Fields(value), inside_objects=True)
            yield from ((f"{column}.{name}", size) for name, size in inner)
        else:
            yield column, _size(column, value)


def _free_sizes(row: Row, found: dict[str, str], *, inside_objects: bool) -> dict[str, int]:
    taken = set(map(normalize_key, found.values()))
    return {
        column: size
        for column, size in _sizes(row.fields, inside_objects=inside_objects)
        if taken.isdisjoint((normalize_key(column), normalize_key(column).partition(".")[0]))
        and not row.is_claimed(normalize_key(column))
    }


def _answer(row: Row, found: dict[str, str]) -> str | None:
    """The column whose name or value suggests that it is the answer, such as a label."""
    sizes = _free_sizes(row, found, inside_objects=False)
    objects = [column for column in sizes if isinstance(row.fields.peek(normalize_key(column)), dict)]
    texts = [column for column in sizes if sizes[column] and column not in objects]
    prompts_needed = int("prompt" not in found)
    if not texts and prompts_needed:  # Both lie in an object.
        return None
    if replies := [column for column in sizes if _REPLY.search(normalize_key(column))]:
        return max(replies, key=sizes.__getitem__)
    labels = [column for column in sizes if _LABEL.search(normalize_key(column))]
    if len([column for column in texts if column not in labels]) > prompts_needed:
        return None
    numbers = [column for column in sizes if not sizes[column] and not normalize_key(column).endswith("id")]
    return next(iter(objects + labels + numbers), None)


def propose(row: Row, *parts: str) -> dict[str, str]:
    """Proposes a column for each part: one with a standard name, or else the columns with the most text, in order."""
    found = {part: names[0] for part in parts if (names := row.candidates(part))}
    if "answer" in parts and "answer" not in found and (answer := _answer(row, found)):
        found["answer"] = answer
    sizes = _free_sizes(row, found, inside_objects=True)
    missing = [part for part in parts if part not in found]
    longest = sorted(sizes, key=lambda column: -sizes[column])[: len(missing)]
    found |= zip(missing, (column for column in sizes if column in longest), strict=False)
    return {part: found[part] for part in parts} if len(found) == len(parts) else {}
