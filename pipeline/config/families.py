"""The registry of model families. Each is imported by name, so that editing one reruns no job of another."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.config.base import BadKeyError, Settings, suggestion
from pipeline.config.model import ModelSettings
from pipeline.config.own_code import admit_saved_code, is_own, load_object

KEYED = False

DEFAULT_FAMILY = "qwen3"
TIMED_FAMILY = "lfm2"
"""What `size: auto` pretrains if the config names no family or shape. A large model gets the default family."""
FAMILIES = {
    "qwen3": "pipeline.models.dense.settings:DenseSettings",
    "llama": "pipeline.models.dense.settings:DenseSettings",
    "lfm2": "pipeline.models.lfm2.settings:Lfm2Settings",
    "moth": "pipeline.models.moth.settings:MothSettings",
    "luna": "pipeline.models.luna.settings:LunaSettings",
    "chimera": "pipeline.models.chimera.settings:ChimeraSettings",
    "torchtitan": "pipeline.models.titan.settings:TitanSettings",
}
LORA_MODULE = "pipeline.models.hub.lora"
"""Imported by name, so that editing it reruns no job without LoRA."""
FOREIGN_FAMILY = "hub"
"""The family of any `transformers` model. Only `init` selects it, and `arch` cannot."""
SAVED_FAMILIES = FAMILIES | {FOREIGN_FAMILY: "pipeline.models.hub.settings:HubSettings"}
# Other projects' folder layouts, by the name of their folder in `results/export/`.
LAYOUTS = {"tiny-agent": "pipeline.models.moth.layout:TinyAgentLayout"}


def family(arch: str, known: Mapping[str, str] = FAMILIES) -> type[ModelSettings]:
    """The settings class of a family. `arch` is a built-in name, or `module:Class`."""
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
    """The settings that a model folder stores. Code that they name is imported only if the user trusts it."""
    if is_own(arch := str(values.get("arch"))):
        admit_saved_code(arch, folder)
    return model_settings(values, SAVED_FAMILIES)
