"""Adds the defaults of new settings to `pipeline/config/first_defaults.json`. `make generated` runs it."""

import json
from collections.abc import Iterator
from typing import Any

from pipeline.config.base import Settings
from pipeline.config.families import SAVED_FAMILIES, family
from pipeline.config.keys import FIRST_DEFAULTS, defaults
from pipeline.stages.planning.registry import the_pipeline


def _subclasses(kind: type[Settings]) -> Iterator[type[Settings]]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def with_new_settings() -> dict[str, Any]:
    the_pipeline()
    for arch in SAVED_FAMILIES:
        family(arch, SAVED_FAMILIES)
    ours = {kind for kind in _subclasses(Settings) if kind.__module__.startswith("pipeline.")}
    assert len({kind.__name__ for kind in ours}) == len(ours), "the file tells settings classes apart by their names"
    todays = {name: value for kind in ours for name, value in defaults(kind).items()}
    return dict(sorted((todays | json.loads(FIRST_DEFAULTS.read_bytes())).items()))


if __name__ == "__main__":
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in with_new_settings().items()]
    FIRST_DEFAULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
