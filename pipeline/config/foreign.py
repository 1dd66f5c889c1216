"""Recognises the models that other tools wrote: those of `transformers`, and those in a project's own layout."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.config.families import LAYOUTS
from pipeline.config.model import ModelSettings
from pipeline.config.own_code import load_object
from pipeline.store.atomic import read_note

KEYED = False

STOCK_IMPORTER = "pipeline.models.hub.adopting"


class Layout(ABC):
    """How the project that a family comes from stores a model. Planning reads this, so it imports no torch."""

    module: str
    """Has `adopt(name, chats=…)`, `adopt_tokenizer(name)` and `export(source, target)`."""
    files: tuple[str, ...]
    """What `export` writes."""

    @abstractmethod
    def recognises(self, config: Mapping[str, Any]) -> bool:
        """From the content of a `config.json`."""

    @abstractmethod
    def settings(self, folder: Path) -> ModelSettings: ...

    @abstractmethod
    def inputs(self, folder: Path) -> dict[str, Path]:
        """The files that `adopt` reads, by their portable names."""

    @abstractmethod
    def obstacle(self, model: ModelSettings) -> str | None:
        """What a model needs before it can be exported."""


def layouts() -> dict[str, Layout]:
    return {name: load_object(path)() for name, path in LAYOUTS.items()}


def layout_of(folder: Path) -> Layout | None:
    config = read_note(folder / "config.json")
    if "snakelm" in config or "model_type" in config:
        return None
    return next((layout for layout in layouts().values() if layout.recognises(config)), None)


def _is_stock(folder: Path) -> bool:
    config, tokenizer = (read_note(folder / name) for name in ("config.json", "tokenizer_config.json"))
    # `transformers` copies our section into a config that it saves, and may save another tokenizer beside it.
    return "model_type" in config and any(file and "snakelm" not in file for file in (config, tokenizer))


def is_hub_name(name: str) -> bool:
    """`owner/model`, where no local folder is called `owner`."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(@\S+)?", name)) and not Path(name.partition("/")[0]).exists()


def importer_of(name: str) -> str | None:
    """The module whose `adopt` takes this model in. None for a folder of ours."""
    folder = Path(name).expanduser()
    if layout := layout_of(folder):
        return layout.module
    return STOCK_IMPORTER if _is_stock(folder) or is_hub_name(name) else None
