"""From YAML files to a `Config`, with errors that name the file, the line and the key.

Snakemake has parsed the files already, but it accepts duplicate keys, loses line numbers and
reads `1e-3` as text. So they are read again here.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from pipeline.config.base import BadKeyError, SpelledFloat, SpelledInt, flattened, merged, nested
from pipeline.config.data import as_list
from pipeline.config.families import DEFAULT_FAMILY
from pipeline.config.model import ModelSettings
from pipeline.config.root import Config
from pipeline.config.tokenizers import DEFAULT_TOKENIZER
from pipeline.config.training import LENGTH_KEYS
from pipeline.config.urls import without_secrets
from pipeline.errors import UserError

KEYED = False

NUMBER = re.compile(r"[-+]?(\d[\d_]{0,99}(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?$", re.ASCII)
WORDS = {"null": None, "~": None, "true": True, "false": False}
WHOLE_VALUES = ("reward", "json_schema", "schema")
"""Keys whose mapping is a single value. A later config file replaces it, instead of merging it like a section."""


class _Loader(yaml.SafeLoader):
    """YAML with numbers as people write them: `1e-3` is a float, and `010` is ten."""


def _number(text: str) -> int | float | str:
    """The number that `text` spells, or else `text` itself."""
    if not NUMBER.fullmatch(text):
        return text
    digits = text.replace("_", "")
    number = SpelledInt(digits) if digits.lstrip("-+").isdigit() else SpelledFloat(digits)
    number.text = text
    return number


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", NUMBER, list("-+.0123456789"))
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: _number(node.value))
_Loader.add_constructor("tag:yaml.org,2002:float", lambda _, node: _number(node.value))
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


@dataclass(frozen=True)
class RawConfig:
    """The user's own keys, and where each dotted key was written."""

    values: dict[str, Any]
    places: dict[str, str]

    def merged(self, other: "RawConfig") -> "RawConfig":
        return RawConfig(override(self.values, other.values), self.places | other.places)

    def validate(self, start: ModelSettings | None = None) -> Config:
        """`start` is the model that `init` names."""
        try:
            return Config.with_stages().model_validate(self.values, context=start)
        except ValidationError as error:
            raise UserError(self.describe(error)) from None

    def section(self, name: str) -> "RawConfig":
        """One section as a whole config."""
        places = {key.partition(".")[2]: place for key, place in self.places.items() if key.partition(".")[0] == name}
        return RawConfig(self.values[name], places)

    @property
    def given_keys(self) -> list[str]:
        """The dotted keys that the user wrote, and the sections around them."""
        paths = (key.split(".") for key, value in flattened(self.values).items() if value is not None)
        return list(dict.fromkeys(".".join(path[:end]) for path in paths for end in range(1, len(path) + 1)))

    def place(self, key: str) -> str:
        """Where `key`, or else the nearest section around it, was written."""
        while key not in self.places and key:
            key = key.rpartition(".")[0]
        return self.places.get(key, "config")

    def describe(self, error: ValidationError) -> str:
        problems: dict[str, list[str]] = {}
        found: dict[str, str] = {}
        faults = error.errors()
        # A bad key also leaves missing the keys that derive from it, which would only distract.
        for fault in [fault for fault in faults if fault["type"] != "missing"] or faults:
            cause = fault.get("ctx", {}).get("error")
            # A union adds the name of each alternative to the location.
            parts = [
                str(part)
                for part in fault["loc"]
                if not re.search(r"[-\[]|^(int|float|bool|str)$|^[A-Z][a-z]+Settings$", str(part))
            ]
            key = ".".join([*parts, cause.key] if isinstance(cause, BadKeyError) else parts)
            problems.setdefault(key, []).append(str(cause or fault["msg"]).replace("Input should be", "expected"))
            if cause is None and fault["type"] != "missing":
                found[key] = without_secrets(f", found {fault['input']!r}")
        return "\n".join(
            f"{self.place(key)}: {key}: {'; or '.join(messages)}{found.get(key, '')}"
            for key, messages in problems.items()
        )


def override(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Merges `changes` into `base`, key by key, with two exceptions.

    A different `arch` or `kind` replaces its whole section. A key for the length of training, such as `steps`, removes
    the other such keys, such as `epochs`.
    """
    defaults = {"arch": DEFAULT_FAMILY, "kind": DEFAULT_TOKENIZER}
    if any(key in changes and changes[key] != base.get(key, default) for key, default in defaults.items()):
        return dict(changes)
    replaces_length = any(key in changes for key in LENGTH_KEYS)
    merged = {key: value for key, value in base.items() if not (replaces_length and key in LENGTH_KEYS)}
    for key, value in changes.items():
        both_sections = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping) and key not in WHOLE_VALUES
        merged[key] = override(merged[key], value) if both_sections else value
    return merged


def _locate(node: yaml.Node, path: Path, prefix: str, places: dict[str, str]) -> None:
    """Adds the file and line of every key below `node` to `places`, and refuses duplicate keys."""
    if prefix.count(".") > 20 or len(places) > 100_000:
        raise UserError(f"{path}: the config refers to itself, or is nested far too deeply")
    children: list[tuple[str, yaml.Node, yaml.Node]] = []
    if isinstance(node, yaml.MappingNode):
        children = [(str(key.value), key, value) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(str(index), value, value) for index, value in enumerate(node.value)]
    for name, start, value in children:
        key = prefix + name
        place = f"{path}:{start.start_mark.line + 1}"
        if key in places:
            raise UserError(f"{place}: duplicate key '{key}', first given at {places[key]}. Keep one of them.")
        places[key] = place
        _locate(value, path, f"{key}.", places)


def read_file(path: Path) -> RawConfig:
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise UserError(f"{path}: cannot read the config: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: Snakemake reads a config only as UTF-8. Save it as UTF-8.") from None
    places = {"": str(path)}
    try:
        loader = _Loader(text)
        node = loader.get_single_node()
        if not isinstance(node, yaml.MappingNode):
            raise UserError(f"{path}: expected keys such as 'data:' at the top level")
        _locate(node, path, "", places)
        return RawConfig(loader.construct_document(node), places)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path}: not valid YAML: {error}") from None


def _typed(value: Any, *, in_sweep: bool = False) -> Any:
    """Converts nested `--config` values, which Snakemake passes as strings. In a list, the word `null` stays text."""
    if isinstance(value, Mapping):
        typed = {key: _typed(item, in_sweep=in_sweep or key == "sweep") for key, item in value.items()}
        return typed | {key: item for key, item in value.items() if key == "json_schema" and isinstance(item, Mapping)}
    if isinstance(value, list):
        return [_number(item) if isinstance(item, str) and not in_sweep else _typed(item) for item in value]
    return WORDS.get(value.lower(), _number(value)) if isinstance(value, str) else value


def refuse_untyped_schema(overrides: Mapping[str, Any]) -> None:
    """Snakemake drops the quotes of `--config`, so that a JSON Schema's "5" cannot be told from its 5."""
    for key, value in flattened(overrides).items():
        if "json_schema." in key and any(isinstance(one, str) and _typed(one) is not one for one in as_list(value)):
            raise UserError(f"--config: {key}: cannot tell whether {value} is a string. Put the schema in a file.")


def read_config(
    files: Sequence[Path], overrides: Mapping[str, Any] | None = None, origin: str = "--config"
) -> RawConfig:
    """Later files override earlier ones, and `--config` overrides them all."""
    raw = RawConfig({}, {})
    for path in files:
        raw = raw.merged(read_file(path))
    values = _typed(overrides or {})
    keys = [f"{key}.{name}" for key, value in values.items() if isinstance(value, dict) for name in value]
    keys += [key for key, value in values.items() if not isinstance(value, dict)]
    return raw.merged(RawConfig(values, dict.fromkeys(keys, origin)))


def changed_model(model: ModelSettings, changes: Mapping[str, Any]) -> ModelSettings:
    """The settings of a saved model, with some keys replaced."""
    try:
        return type(model).model_validate(merged(model.dump(), changes))
    except ValidationError as error:
        raise UserError(RawConfig({}, {"": "model"}).describe(error)) from None


def read_assignments(words: Sequence[str]) -> dict[str, Any]:
    """Parses command line arguments such as `grammar.mode=balanced` into nested sections."""
    values = {}
    for word in words:
        key, equals, value = word.partition("=")
        try:
            values[key] = yaml.load(value, _Loader)
        except yaml.YAMLError:
            equals = ""
        if not equals:
            raise UserError(f"expected KEY=VALUE, such as grammar.mode=balanced, found '{without_secrets(word)}'")
    return nested(values)
