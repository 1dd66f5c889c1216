"""A record's keys, in any letter case. Each is taken by the code that uses it, so those that are left can be named."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from pipeline.errors import MalformedError

_CONTAINERS = (dict, list)
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=str)
_OPENS_A_VALUE = re.compile(r"""\s*(\[\s*[\[{"'\]\d]|\{\s*["'}])""")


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


def kind_of(value: Any) -> str:
    names: dict[type, str] = {type(None): "null", dict: "an object", list: "a list", str: "text"}
    return names.get(type(value), repr(value)[:40])


def as_json(value: Any) -> str:
    return _ENCODER.encode(value)


def parsed(value: Any) -> Any:
    """A list or an object that a cell spells as JSON, or as Python or NumPy print it. Anything else stays as it is."""
    if not isinstance(value, str) or value[:1].isalnum() or not _OPENS_A_VALUE.match(value):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    try:
        return json.loads(as_json(ast.literal_eval(value.strip().replace("}\n {", "}, {"))))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return value


def structure(value: Any, what: str) -> Any:
    """The same, where text cannot be meant."""
    found = parsed(value) if has_content(value) else None
    if isinstance(found, str):
        if found.strip() == "null":
            return None
        raise MalformedError(f"{what} is text that is not valid JSON")
    return found


class Fields:
    """One object of a record."""

    __slots__ = ("_family", "_keys", "_left", "_path", "_reasoning", "_values")

    def __init__(self, values: Mapping[str, Any], path: str = "", family: "list[Fields] | None" = None) -> None:
        self._values = values
        self._path = path
        self._keys = _by_plain_name(tuple(values))
        self._left = set(values)
        self._reasoning: tuple[str, ...] = ()
        self._family = [] if family is None else family
        if family is not None:
            family.append(self)

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def first(self, names: Iterable[str]) -> str | None:
        """The first of these that has content, or else that is there."""
        present = [name for name in names if name in self._keys]
        return next((name for name in present if has_content(self.peek(name))), next(iter(present), None))

    def peek(self, name: str | None) -> Any:
        return self._values[self._keys[name]] if name in self._keys else None

    def take(self, *names: str | None) -> Any:
        """The value of the first that has content."""
        name = names[0] if len(names) == 1 else self.first(filter(None, names))
        if name not in self._keys:
            return None
        self._left.discard(self._keys[name])
        return self._values[self._keys[name]]

    def inner(self, values: Mapping[str, Any], name: str) -> "Fields":
        """An object that was taken from this one."""
        return Fields(values, f"{self._path}{name}.", self._family)

    def leave(self, name: str | None) -> None:
        """Undoes `take`."""
        if name in self._keys:
            self._left.add(self._keys[name])

    def take_reasoning(self, *names: str) -> Any:
        """Whether that is used depends on the run."""
        if name := self.first(names):
            self._reasoning += (self._keys[name],)
        return self.take(name)

    def reasoning(self) -> dict[str, Any]:
        """What was so taken, here or in an inner object, by its dotted path."""
        found = (
            (fields._path + key, fields._values[key]) for fields in (self, *self._family) for key in fields._reasoning
        )
        return {path: value for path, value in found if has_content(value)}

    def is_all_taken(self) -> bool:
        """A quick look, which is false where `unused` or `reasoning` may have something."""
        return not (self._left or self._family or self._reasoning)

    def is_left(self, key: str) -> bool:
        return key in self._left and has_content(self._values[key])

    def has(self, column: str) -> bool:
        """With dots, a column that the user named may lie in an inner object."""
        if column in self._keys or (name := normalize_key(column)) in self._keys:
            return True
        outer, _, rest = name.partition(".")
        return isinstance(values := parsed(self.peek(outer)), dict) and Fields(values).has(rest)

    def follow(self, column: str) -> Any:
        """Takes such a column."""
        name = column if column in self._keys else normalize_key(column)
        if name in self._keys or not self.has(name):
            return self.take(name)
        outer, _, rest = name.partition(".")
        known = (fields for fields in self._family if fields._path == f"{self._path}{outer}.")
        return (next(known, None) or self.inner(parsed(self.take(outer)), outer)).follow(rest)

    def unused(self) -> dict[tuple[str, str], Any]:
        """The content that was not taken, here or in an inner object, by that object's path and its key."""
        return {
            (fields._path, key): value
            for fields in (self, *self._family)
            if fields._left
            for key, value in fields._values.items()
            if fields.is_left(key)
        }
