"""Looks up a record's keys in any letter case, and tracks which were used, so that the rest can be reported."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from functools import lru_cache
from json.encoder import encode_basestring
from typing import Any

from pipeline.data.records import JsonNumber
from pipeline.errors import MalformedError

_CONTAINERS = (dict, list)
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=str)
_DECODER = json.JSONDecoder(parse_float=JsonNumber)
_STARTS_LIKE_JSON = re.compile(r"""\s*(\[\s*[\[{"'\]\d]|\{\s*["'}])""")


@lru_cache(maxsize=4096)
def normalize_key(key: str) -> str:
    return key.strip().lower()


@lru_cache(maxsize=1024)
def _by_plain_name(keys: tuple[str, ...]) -> dict[str, str]:
    return {normalize_key(key): key for key in reversed(keys)}


def has_content(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value) and not value.isspace()
    if isinstance(value, _CONTAINERS):
        return any(map(has_content, value.values() if isinstance(value, dict) else value))
    return value is not None and value == value


def all_text(value: Any) -> Iterator[str]:
    """Every string in a record, whatever its columns."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from all_text(item)


def text_length(value: Any) -> int:
    """The number of characters in all the strings of a value."""
    if isinstance(value, str):
        return len(value)
    if not isinstance(value, _CONTAINERS):
        return 0
    items = value.values() if isinstance(value, dict) else value
    return sum(text_length(item) for item in items if not isinstance(item, float))  # Scores and embeddings are many.


def describe_type(value: Any) -> str:
    names: dict[type, str] = {type(None): "null", dict: "an object", list: "a list", str: "text"}
    return names.get(type(value), repr(value)[:40])


def as_json(value: Any) -> str:
    return _ENCODER.encode(value)


def as_written(value: Any) -> str:
    """Like `as_json`, but each number is spelled as in its file. It is for values that are trained as text."""
    if isinstance(value, str):
        return encode_basestring(value)
    if type(value) is int:
        return str(value)
    if isinstance(value, JsonNumber):
        return value.spelling
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_written, value))}]"
    if isinstance(value, dict):
        members = [f"{encode_basestring(str(key))}: {as_written(item)}" for key, item in value.items()]
        return f"{{{', '.join(members)}}}"
    return as_json(value)


def parsed(value: Any) -> Any:
    """Parses a cell that spells a list or an object in JSON, or as Python or NumPy print it.

    Other values are unchanged.
    """
    if not isinstance(value, str) or value[:1].isalnum() or not _STARTS_LIKE_JSON.match(value):
        return value
    try:
        return _DECODER.decode(value)
    except (ValueError, RecursionError):
        pass
    try:
        return json.loads(as_json(ast.literal_eval(value.strip().replace("}\n {", "}, {"))))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return value


def parse_structure(value: Any, what: str) -> Any:
    """Like `parsed`, for a value that must be a list, an object or empty."""
    found = parsed(value) if has_content(value) else None
    if isinstance(found, str):
        if found.strip() == "null":
            return None
        raise MalformedError(f"{what} is text that is not valid JSON")
    return found


class Fields:
    """One object of a record. `take` marks a key as used, and `peek` does not."""

    __slots__ = ("_descendants", "_keys", "_path", "_reasoning", "_untaken", "_values")

    def __init__(self, values: Mapping[str, Any], path: str = "", descendants: "list[Fields] | None" = None) -> None:
        self._values = values
        self._path = path
        self._keys = _by_plain_name(tuple(values))
        self._untaken = set(values)
        self._reasoning: tuple[str, ...] = ()
        self._descendants = [] if descendants is None else descendants
        if descendants is not None:
            descendants.append(self)

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def first(self, names: Iterable[str]) -> str | None:
        """The first of the `names` whose value has content, or else the first that the object has."""
        present = [name for name in names if name in self._keys]
        return next((name for name in present if has_content(self.peek(name))), next(iter(present), None))

    def peek(self, name: str | None) -> Any:
        return self._values[self._keys[name]] if name in self._keys else None

    def take(self, *names: str | None) -> Any:
        """The value of the first of the `names` that has content. Its key is marked as used."""
        name = names[0] if len(names) == 1 else self.first(filter(None, names))
        if name not in self._keys:
            return None
        self._untaken.discard(self._keys[name])
        return self._values[self._keys[name]]

    def inner(self, values: Mapping[str, Any], name: str) -> "Fields":
        """Tracks a nested object, which was taken from this one under `name`."""
        return Fields(values, f"{self._path}{name}.", self._descendants)

    def leave(self, name: str | None) -> None:
        """Undoes `take`."""
        if name in self._keys:
            self._untaken.add(self._keys[name])

    def take_reasoning(self, *names: str) -> Any:
        """Takes a key that holds reasoning. It counts as used only under `include_reasoning`."""
        if name := self.first(names):
            self._reasoning += (self._keys[name],)
        return self.take(name)

    def reasoning(self) -> dict[str, Any]:
        """The values that `take_reasoning` took, here or in a nested object, by their dotted paths."""
        found = (
            (fields._path + key, fields._values[key])
            for fields in (self, *self._descendants)
            for key in fields._reasoning
        )
        return {path: value for path, value in found if has_content(value)}

    def is_all_taken(self) -> bool:
        """A fast check. If it is true, `unused` and `reasoning` are empty."""
        return not (self._untaken or self._descendants or self._reasoning)

    def is_unused(self, key: str) -> bool:
        return key in self._untaken and has_content(self._values[key])

    def has(self, column: str) -> bool:
        """Whether it has a column. A dotted name, such as `data.question`, reaches into a nested object."""
        if column in self._keys or (name := normalize_key(column)) in self._keys:
            return True
        outer, _, rest = name.partition(".")
        return isinstance(values := parsed(self.peek(outer)), dict) and Fields(values).has(rest)

    def follow(self, column: str) -> Any:
        """Like `take`, for a name that may be dotted."""
        name = column if column in self._keys else normalize_key(column)
        if name in self._keys or not self.has(name):
            return self.take(name)
        outer, _, rest = name.partition(".")
        known = (fields for fields in self._descendants if fields._path == f"{self._path}{outer}.")
        return (next(known, None) or self.inner(parsed(self.take(outer)), outer)).follow(rest)

    def unused(self) -> dict[tuple[str, str], Any]:
        """The values that were not taken, here or in a nested object, by that object's path and their key."""
        return {
            (fields._path, key): value
            for fields in (self, *self._descendants)
            if fields._untaken
            for key, value in fields._values.items()
            if fields.is_unused(key)
        }
