"""Removes from a report what its author would not want to share: secrets in URLs, and the folders of their machine."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.config.urls import without_secrets

ELSEWHERE = "…/"
"""Stands for the folders of an absolute path outside the working directory."""

_START = r"(?:^|(?<=[\s'\"`(\[{=,])|(?<=[^/]:)(?!//)|file://)"
# A folder's name may hold spaces, but it doesn't start or end with one.
_FOLDERS = re.compile(rf"{_START}/+(?:[^\s/'\"`]+(?: [^\s/'\"`:,]+){{0,4}}/+(?=[^\s'\"`]))*(?=[^\s/])")


def shareable_text(text: str) -> str:
    """A path in the working directory becomes relative. Of any other absolute path only the last part stays."""
    here = re.escape(str(Path.cwd()))
    relative = re.sub(rf"{_START}{here}/+(?=[^\s/])", "", text)
    return without_secrets(_FOLDERS.sub(ELSEWHERE, relative))


def _whole_value(value: str) -> str:
    """For a config value. Unlike a path inside a message, it is known where this one ends, whatever it contains."""
    path = Path(value)
    if not path.is_absolute() or not path.name:
        return shareable_text(value)
    if path.is_relative_to(Path.cwd()):
        return str(path.relative_to(Path.cwd()))
    return ELSEWHERE + path.name


def shareable_config(value: Any, *, text: bool, key: str = "") -> Any:
    """Prompts are kept only if `text` is true. They are never treated as paths, even if they start with a slash."""
    if isinstance(value, Mapping):
        shown = {}
        for name, item in value.items():
            last = str(name).rpartition(".")[2]
            if text or last != "prompts":
                shown[_whole_value(str(name))] = shareable_config(item, text=text, key=last)
        return shown
    if isinstance(value, list | tuple):
        return [shareable_config(item, text=text, key=key) for item in value]
    if not isinstance(value, str):
        return value
    return without_secrets(value) if key == "prompts" else _whole_value(value)
