"""Infers a JSON Schema from examples. It fixes keys and types, and never the values, since new ones will come."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

TYPES = ((bool, "boolean"), (int | float, "number"), (str, "string"), (list, "array"), (dict, "object"))
UNSEEN_KEYS = 0.1
"""If more than this share of the objects has a key that no other has, the keys are data too, as in a map of names."""


def _type_of(value: Any) -> str:
    return next((name for kind, name in TYPES if isinstance(value, kind)), "null")


def _object_keywords(objects: Sequence[dict[str, Any]]) -> dict[str, Any]:
    values: dict[str, list[Any]] = defaultdict(list)
    places: dict[str, list[float]] = defaultdict(list)
    for one in objects:
        for place, (key, value) in enumerate(one.items()):
            values[key].append(value)
            places[key].append((place + 0.5) / len(one))
    if not values:
        return {}
    with_own_key = sum(any(len(values[key]) == 1 for key in one) for one in objects)
    if with_own_key > UNSEEN_KEYS * len(objects):
        return {"additionalProperties": infer_schema([value for own in values.values() for value in own])}
    required = [key for key, own in values.items() if len(own) == len(objects)]
    # llama.cpp and Ollama write the required keys first, whatever the schema's order.
    keys = sorted(values, key=lambda key: (key not in required, statistics.fmean(places[key])))
    return {
        "properties": {key: infer_schema(values[key]) for key in keys},
        "required": keys[: len(required)],
        "additionalProperties": False,
    }


def infer_schema(values: Sequence[Any]) -> dict[str, Any]:
    types = sorted(set(map(_type_of, values)))
    if types in ([], ["null"]):
        return {}
    schema: dict[str, Any] = {"type": types[0] if len(types) == 1 else types}
    if "object" in types:
        schema |= _object_keywords([value for value in values if isinstance(value, dict)])
    if "array" in types:
        schema["items"] = infer_schema([item for value in values if isinstance(value, list) for item in value])
    return schema
