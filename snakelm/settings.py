"""What the settings of your own model family are made of. It imports no torch. See docs/extending.md."""

from pipeline.config.base import BadKeyError, Settings
from pipeline.config.model import ModelSettings

__all__ = ["BadKeyError", "ModelSettings", "Settings"]
