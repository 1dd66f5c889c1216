"""A folder that holds only an adapter finds its base again, and never takes another model for it."""

import os
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.store.atomic import read_note
from pipeline.store.hashing import hash_file, hash_value

ADAPTER_NOTE = "snakelm_base.json"
"""In a stage's `adapter` folder. With a `config.json` there, `transformers` would look for the base's weights."""


def _weights_hash(folder: Path) -> str:
    return hash_value([hash_file(path) for path in sorted(folder.glob("*.safetensors"))])


def note_base(base: Path, name: str | None) -> dict[str, Any]:
    """`name` is where the base is published."""
    return {"places": [*filter(None, [name]), os.path.relpath(base)], "hash": _weights_hash(base)}


def _note(folder: Path) -> dict[str, Any] | None:
    return read_note(folder / ADAPTER_NOTE) or read_note(folder / "config.json").get("snakelm", {}).get("base")


def base_places(folder: Path) -> list[str]:
    """Empty for a folder with all its weights. The last is where training read the base."""
    return list((_note(folder) or {}).get("places", []))


def base_of(folder: Path) -> Path | None:
    """None for a folder with all its weights. A place counts from any folder above it, and from the working one."""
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
