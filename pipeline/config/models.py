"""The registry of model families."""

from typing import Any

from pipeline.config.base import choose
from pipeline.config.families.base import ModelSettings
from pipeline.config.families.chimera import ChimeraSettings
from pipeline.config.families.dense import DenseSettings
from pipeline.config.families.hub import HubSettings
from pipeline.config.families.luna import LunaSettings
from pipeline.config.families.moth import MothSettings
from pipeline.config.families.titan import TitanSettings

__all__ = ["DEFAULT_FAMILY", "FAMILIES", "ModelSettings", "model_settings", "saved_settings"]

DEFAULT_FAMILY = "qwen3"
FAMILIES: dict[str, type[ModelSettings]] = {
    "qwen3": DenseSettings,
    "llama": DenseSettings,
    "moth": MothSettings,
    "luna": LunaSettings,
    "chimera": ChimeraSettings,
    "torchtitan": TitanSettings,
}


def model_settings(values: Any) -> ModelSettings:
    return choose(values, "arch", FAMILIES, DEFAULT_FAMILY)


def saved_settings(values: Any) -> ModelSettings:
    """Of a model folder, which may also hold another tool's model."""
    return choose(values, "arch", FAMILIES | {"hub": HubSettings}, DEFAULT_FAMILY)
