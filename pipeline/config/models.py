"""The registry of model families."""

from typing import Any

from pipeline.config.base import choose
from pipeline.config.families.base import ModelSettings
from pipeline.config.families.dense import DenseSettings
from pipeline.config.families.luna import LunaSettings
from pipeline.config.families.moth import MothSettings

__all__ = ["DEFAULT_FAMILY", "FAMILIES", "ModelSettings", "model_settings"]

DEFAULT_FAMILY = "qwen3"
FAMILIES: dict[str, type[ModelSettings]] = {
    "qwen3": DenseSettings,
    "llama": DenseSettings,
    "moth": MothSettings,
    "luna": LunaSettings,
}


def model_settings(values: Any) -> ModelSettings:
    return choose(values, "arch", FAMILIES, DEFAULT_FAMILY)
