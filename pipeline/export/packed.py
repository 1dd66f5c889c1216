"""A model folder whose ternary weights take 2 bits each."""

import shutil
from pathlib import Path

from pipeline.errors import UserError
from pipeline.models.abilities import Ternary
from pipeline.models.base import write_tensors
from pipeline.models.folders import load_model


def write_packed(source: Path, target: Path) -> None:
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"), copy_function=shutil.copyfile)
    model = load_model(source).model
    if not isinstance(model, Ternary):
        raise UserError(f"a packed export needs packed_weights(), which {type(model).__name__} doesn't have")
    write_tensors(target, model.packed_weights())
