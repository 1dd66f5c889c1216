"""The base class of all settings."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, model_validator

from pipeline.config.other_names import replacement

Auto = Literal["auto"]
T = TypeVar("T", bound="Settings")
V = TypeVar("V")

DESCRIBED = bool(os.environ.get("SNAKELM_DESCRIBE_SETTINGS"))
"""Only `make generated` needs the fields' docstrings. Reading them would add a tenth to every call of Snakemake."""

UNKEYED = "unkeyed"
Unkeyed = Annotated[V, UNKEYED]
"""Marks a setting that changes how a job is carried out and not its result. It stays out of the job's key."""
EXECUTION = "execution"
Execution = Annotated[V, UNKEYED, EXECUTION]
"""An unkeyed setting that people compare, such as the device. An experiment that changes one gets its own jobs."""


class Spelled:
    """A number that remembers how it was written, so that a setting of type `str` reads `007` as "007", not "7"."""

    text: str


class SpelledInt(int, Spelled):
    pass


class SpelledFloat(float, Spelled):
    pass


def _as_written(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_written(item) for item in value]
    return value.text if isinstance(value, Spelled) else value


@cache
def _text_keys(kind: type["Settings"]) -> set[str]:
    """The fields that take a string or a data source, and no number."""
    words = {name: set(re.findall(r"\w+", str(field.annotation))) for name, field in kind.model_fields.items()}
    return {name for name, own in words.items() if own & {"str", "Source"} and not own & {"int", "float", "bool"}}


class BadKeyError(ValueError):
    """Raised by the validator of a whole section to name the key at fault, so that the message has its line."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def suggestion(found: object, valid: Iterable[str]) -> str:
    """The nearest valid name, or all of them when none is near."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(str(found).lower(), names, n=1, cutoff=0.5)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`changes` over `base`, key by key at every depth."""
    both = (key for key in changes if isinstance(changes[key], Mapping) and isinstance(base.get(key), Mapping))
    return {**base, **changes, **{key: merged(base[key], changes[key]) for key in both}}


def nested(dotted: Mapping[str, Any]) -> dict[str, Any]:
    """From {"a.b": 1} to {"a": {"b": 1}}."""
    values: dict[str, Any] = {}
    for key, value in dotted.items():
        section = value
        for part in reversed(key.split(".")):
            section = {part: section}
        values = merged(values, section)
    return values


def flattened(value: Any, prefix: str = "") -> dict[str, Any]:
    """From {"a": {"b": 1}} to {"a.b": 1}. A list of sections is numbered: "a.0.b"."""
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return {prefix[:-1]: value}
    return {key: leaf for name, item in value.items() for key, leaf in flattened(item, f"{prefix}{name}.").items()}


class Settings(BaseModel):
    """Frozen, and strict about unknown keys. A field's docstring is its line in the schema."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=DESCRIBED,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            for key, value in values.items():
                if key not in cls.model_fields:
                    section = cls.__name__.removesuffix("Settings").lower()
                    hint = replacement(key, section) or suggestion(key, cls.model_fields)
                    raise BadKeyError(str(key), f"unknown key. {hint}")
                if isinstance(value, bool) and "bool" not in str(cls.model_fields[key].annotation):
                    hint = "YAML also reads yes, no, on and off as true or false."
                    raise BadKeyError(key, f"expected a number or text, found {value}. {hint}")
        return values

    @model_validator(mode="before")
    @classmethod
    def _keep_text_as_written(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        return {**values, **{key: _as_written(values[key]) for key in _text_keys(cls) & values.keys()}}

    def unused(self) -> dict[str, str]:
        """The keys that have no effect given the other values, each with the condition, such as "under sgd"."""
        return {}

    def narrowed(self, kind: type[T]) -> T:
        """A copy as one of its base classes, for a stage that reads only the base class's settings."""
        return kind(**{name: getattr(self, name) for name in kind.model_fields})

    def dump(self, *, only: set[str] | None = None, without: set[str] | None = None) -> dict[str, Any]:
        """The resolved values as JSON data."""
        return self.model_dump(mode="json", include=only, exclude=without)


def choose(values: Any, key: str, members: Mapping[str, type[T]], default: str) -> T:
    """Validates a section with the settings class that its `key` selects, as `kind: bpe` selects a tokenizer's."""
    if isinstance(values, Settings):
        values = values.dump()
    if not isinstance(values, Mapping):
        raise ValueError(f"expected a section such as {{{key}: {default}}}, found {values!r}")
    name = str(values.get(key, default))
    if name not in members:
        raise BadKeyError(key, f"unknown {key} '{name}'. {suggestion(name, members)}")
    return members[name].model_validate({**values, key: name})
