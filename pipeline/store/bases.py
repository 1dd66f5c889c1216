"""Finds the base model of a folder that holds only a LoRA adapter, and checks by its hash that it is the right one."""

import os
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.store.atomic import read_json_or_empty
from pipeline.store.hashing import hash_file, hash_value

ADAPTER_NOTE = "snakelm_base.json"
"""Names the base in a stage's `adapter` folder. A `config.json` there would make `transformers` expect all weights."""


def _weights_hash(folder: Path) -> str:
    return hash_value([hash_file(path) for path in sorted(folder.glob("*.safetensors"))])


def note_base(base: Path, name: str | None) -> dict[str, Any]:
    """The record of a base model to save with its adapter. `name` is the base's path under `results/`, if any."""
    return {"places": [*filter(None, [name]), os.path.relpath(base)], "hash": _weights_hash(base)}


def _note(folder: Path) -> dict[str, Any] | None:
    return read_json_or_empty(folder / ADAPTER_NOTE) or read_json_or_empty(folder / "config.json").get(
        "snakelm", {}
    ).get("base")


def base_places(folder: Path) -> list[str]:
    """The paths where the base model may be. The last is where training read it. Empty for a full model."""
    return list((_note(folder) or {}).get("places", []))


def base_of(folder: Path) -> Path | None:
    """The base model's folder, or None for a full model. Paths are tried from each parent folder, then from here."""
    note = _note(folder)
    if note is None:
        return None
    # The store comes first, since a run may publish another model in the base's place.
    for place in reversed(note["places"]):
        for base in (root / place for root in (*folder.resolve().parents, Path())):
            if base.is_dir() and _weights_hash(base) == note["hash"]:
                return base
    raise UserError(
        f"{folder}: holds only a LoRA adapter, and the model that it was trained on is no longer in "
        f"{note['places'][0]}. Put that model back, or use the stage's `model` folder, which is whole."
    )
