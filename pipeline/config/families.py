"""The registry of model families. Each is imported by name, so that an edit to one changes no key of another."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.config.base import BadKeyError, Settings, suggestion
from pipeline.config.model import ModelSettings
from pipeline.config.own_code import admit_saved_code, is_own, load_object

KEYED = False

DEFAULT_FAMILY = "qwen3"
FAMILIES = {
    "qwen3": "pipeline.models.dense.settings:DenseSettings",
    "llama": "pipeline.models.dense.settings:DenseSettings",
    "moth": "pipeline.models.moth.settings:MothSettings",
    "luna": "pipeline.models.luna.settings:LunaSettings",
    "chimera": "pipeline.models.chimera.settings:ChimeraSettings",
    "torchtitan": "pipeline.models.titan.settings:TitanSettings",
}
# `init` can bring a model of another tool, and `arch` cannot name one.
LORA_MODULE = "pipeline.models.hub.lora"
"""Imported by name, so that an edit to it changes no key of a run without LoRA."""
FOREIGN_FAMILY = "hub"
SAVED_FAMILIES = FAMILIES | {FOREIGN_FAMILY: "pipeline.models.hub.settings:HubSettings"}
# By their folders in `results/export/`.
LAYOUTS = {"tiny-agent": "pipeline.models.moth.layout:TinyAgentLayout"}


def family(arch: str, known: Mapping[str, str] = FAMILIES) -> type[ModelSettings]:
    """`arch` is one of ours, or `module:Class`."""
    if arch not in known and not is_own(arch):
        raise BadKeyError("arch", f"unknown arch '{arch}'. {suggestion(arch, known)} Name your own as module:Class.")
    try:
        found = load_object(known.get(arch, arch))
    except LookupError as error:
        raise BadKeyError("arch", str(error)) from None
    if not (isinstance(found, type) and issubclass(found, ModelSettings)):
        raise BadKeyError("arch", f"{arch} must be a subclass of snakelm.settings.ModelSettings")
    if missing := sorted(found.__abstractmethods__):
        raise BadKeyError("arch", f"{arch} must define {', '.join(missing)}")
    return found


def model_settings(values: Any, known: Mapping[str, str] = FAMILIES) -> ModelSettings:
    if isinstance(values, Settings):
        values = values.dump()
    if not isinstance(values, Mapping):
        raise ValueError(f"expected a section such as {{arch: {DEFAULT_FAMILY}}}, found {values!r}")
    arch = str(values.get("arch", DEFAULT_FAMILY))
    return family(arch, known).model_validate({**values, "arch": arch})


def saved_settings(values: Mapping[str, Any], folder: Path) -> ModelSettings:
    """Of a model folder, which is not trusted to name code to run."""
    if is_own(arch := str(values.get("arch"))):
        admit_saved_code(arch, folder)
    return model_settings(values, SAVED_FAMILIES)
