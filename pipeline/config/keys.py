"""Decides which settings go into a job's key: all, except those marked `Unkeyed` and those that have no effect."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from pydantic_core import to_jsonable_python

from pipeline.config.base import EXECUTION, UNKEYED, Settings

KEYED = False


@cache
def _keyed_names(kind: type[Settings]) -> list[str]:
    return [name for name, field in kind.model_fields.items() if UNKEYED not in field.metadata]


def _keyed_value(value: Any) -> Any:
    if isinstance(value, Settings):
        return keyed_values(value)
    if isinstance(value, list | tuple):
        return [_keyed_value(item) for item in value]
    return to_jsonable_python(value)


def keyed_values(settings: Settings) -> dict[str, Any]:
    """The values that go into the key, as JSON data."""
    unused = settings.unused()
    return {name: _keyed_value(getattr(settings, name)) for name in _keyed_names(type(settings)) if name not in unused}


def split_values(settings: Settings) -> tuple[dict[str, Any], dict[str, Any]]:
    """All values as JSON data: those that can enter a key, and the unkeyed ones."""
    keyed_names = _keyed_names(type(settings))
    keyed: dict[str, Any] = {}
    unkeyed: dict[str, Any] = {}
    for name, value in settings:
        if name not in keyed_names:
            unkeyed[name] = to_jsonable_python(value)
        elif isinstance(value, Settings):
            keyed[name], inner = split_values(value)
            unkeyed |= {name: inner} if inner else {}
        else:
            keyed[name] = to_jsonable_python(value)
    return keyed, unkeyed


def without_unkeyed(given: Mapping[str, Any], kind: type[Settings]) -> dict[str, Any]:
    """Removes the unkeyed settings from a section as the user wrote it, which may be incomplete."""
    kept = {}
    for name, value in given.items():
        field = kind.model_fields.get(name)
        if field and UNKEYED in field.metadata:
            continue
        if not (field and isinstance(field.default, Settings) and isinstance(value, Mapping)):
            kept[name] = value
        elif inner := without_unkeyed(value, type(field.default)):
            kept[name] = inner
    return kept


def execution_values(settings: Settings, prefix: str = "") -> dict[str, Any]:
    """The values of the settings marked `Execution`, at any depth, by dotted key."""
    values = {}
    for name, field in type(settings).model_fields.items():
        value = getattr(settings, name)
        if EXECUTION in field.metadata and name not in settings.unused():
            values[prefix + name] = value
        elif isinstance(value, Settings):
            values |= execution_values(value, f"{prefix}{name}.")
    return values


def unused_keys(settings: Settings, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each dotted key that does nothing, at any depth, with its condition."""
    for name, condition in settings.unused().items():
        yield prefix + name, condition
    for name, value in settings:
        if isinstance(value, Settings):
            yield from unused_keys(value, f"{prefix}{name}.")
