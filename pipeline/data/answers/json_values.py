"""Reads, rewrites and compares answers that are JSON."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from pipeline.data.records import JsonNumber
from pipeline.data.schemas.fields import as_written

NOT_JSON: Any = object()
_IN_QUOTES = r'(?:[^"\\]|\\.)*'
_KEY_OR_VALUE = re.compile(rf'"{_IN_QUOTES}":|"({_IN_QUOTES})"|([\w.+-]+)')
"""Only a value has a group, which leaves out its quotes."""


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is no JSON")


def parse_answer(text: str) -> Any:
    """The value that a text spells, or `NOT_JSON`."""
    try:
        return json.loads(text, parse_float=JsonNumber, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return NOT_JSON


def _alternatives(schema: Any, root: Mapping[str, Any], seen: frozenset[str] = frozenset()) -> Iterator[dict[str, Any]]:
    """A schema, and those that it refers to or is made of."""
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword in ("allOf", "anyOf", "oneOf"):
        for part in schema.get(keyword, ()):
            yield from _alternatives(part, root, seen)
    if (reference := schema.get("$ref", "")).startswith("#") and reference not in seen:
        target: Any = root
        for name in reference.split("/")[1:]:
            target = target.get(name) if isinstance(target, dict) else None
        yield from _alternatives(target, root, seen | {reference})


def _in_order(value: Any, schema: Any, root: Mapping[str, Any]) -> Any:
    parts = list(_alternatives(schema, root))
    if isinstance(value, list):
        return [_in_order(item, {"anyOf": [part.get("items") for part in parts]}, root) for item in value]
    if not isinstance(value, dict):
        return value
    known = {key: own for part in parts for key, own in part.get("properties", {}).items()}
    others = {"anyOf": [part.get("additionalProperties") for part in parts]}
    keys = [key for key in known if key in value] + [key for key in value if key not in known]
    return {key: _in_order(value[key], known.get(key, others), root) for key in keys}


def as_decoded(value: Any, schema: Mapping[str, Any]) -> str:
    """A value as constrained decoding writes it: on one line, with its keys in the order of the schema."""
    return as_written(_in_order(value, schema, schema))


def key_phrases(text: str) -> list[str]:
    """What stands between the values of a JSON text and has a key in it, such as `", "city": "`."""
    spans = [found.span(found.lastindex) for found in _KEY_OR_VALUE.finditer(text) if found.lastindex]
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    between = (text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    return [phrase for phrase in between if ":" in phrase]


def _comparable(value: Any) -> str:
    """Equal for equal JSON: the order of keys doesn't count, 1.0 is 1, and true is not 1."""
    if isinstance(value, dict):
        return f"{{{','.join(f'{json.dumps(key)}:{_comparable(value[key])}' for key in sorted(value))}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_comparable, value))}]"
    if isinstance(value, JsonNumber) and value.is_integer():
        return str(int(Decimal(value.spelling)))
    return json.dumps(value)


def same_json(text: str, reference: str) -> bool:
    values = [parse_answer(one) for one in (text, reference)]
    return all(value is not NOT_JSON for value in values) and _comparable(values[0]) == _comparable(values[1])


class Field(NamedTuple):
    """Where a value stands in a JSON answer."""

    path: str = ""
    """Such as `items[].name`."""
    key: str | None = None
    """The last key on that path."""


ROOT = Field()


def with_leaves(value: Any, change: Callable[[Field, Any], Any], field: Field = ROOT) -> Any:
    """The JSON value with each string, number and boolean in it changed."""
    if isinstance(value, dict):
        prefix = field.path and f"{field.path}."
        return {key: with_leaves(item, change, Field(prefix + key, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [with_leaves(item, change, Field(f"{field.path}[]", field.key)) for item in value]
    return value if value is None or value is NOT_JSON else change(field, value)


def leaves_of(value: Any) -> list[tuple[Field, Any]]:
    leaves: list[tuple[Field, Any]] = []
    with_leaves(value, lambda field, leaf: leaves.append((field, leaf)))
    return leaves


def field_values(text: str) -> Counter[tuple[str, str]]:
    """Each field of an answer with its value, such as ("items[].name", '"tea"'). A null counts as a missing field."""
    return Counter((field.path, _comparable(leaf)) for field, leaf in leaves_of(parse_answer(text)))
