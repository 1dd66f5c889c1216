"""A model folder whose ternary weights take 2 bits each."""

import shutil
from pathlib import Path

from pipeline.models.base import write_tensors
from pipeline.models.folders import load_model


def write_packed(source: Path, target: Path) -> None:
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"), copy_function=shutil.copyfile)
    write_tensors(target, load_model(source).model.packed_weights())
