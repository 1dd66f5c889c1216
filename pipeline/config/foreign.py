"""Recognises the models that other tools wrote: those of `transformers`, and those in a project's own layout."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.config.families import LAYOUTS
from pipeline.config.model import ModelSettings
from pipeline.config.own_code import load_object
from pipeline.errors import UserError
from pipeline.store.atomic import read_json_or_empty
from pipeline.store.bases import base_of, base_places

KEYED = False

STOCK_IMPORTER = "pipeline.models.hub.adopting"
ADAPTER_CONFIG = "adapter_config.json"


class FolderLayout(ABC):
    """How the project that a family comes from stores a model. Planning reads this, so it imports no torch."""

    module: str
    """The module with the functions `adopt(name, chats=…)`, `adopt_tokenizer(name)` and `export(source, target)`."""
    files: tuple[str, ...]
    """The files that `export` writes."""

    @abstractmethod
    def recognises(self, config: Mapping[str, Any]) -> bool:
        """Whether a folder with this `config.json` is in this layout."""

    @abstractmethod
    def settings(self, folder: Path) -> ModelSettings: ...

    @abstractmethod
    def inputs(self, folder: Path) -> dict[str, Path]:
        """The files that `adopt` reads, by their portable names."""

    @abstractmethod
    def obstacle(self, model: ModelSettings) -> str | None:
        """Why a model cannot be exported in this layout. None if it can."""


def layouts() -> dict[str, FolderLayout]:
    return {name: load_object(path)() for name, path in LAYOUTS.items()}


def layout_of(folder: Path) -> FolderLayout | None:
    config = read_json_or_empty(folder / "config.json")
    if "snakelm" in config or "model_type" in config:
        return None
    return next((layout for layout in layouts().values() if layout.recognises(config)), None)


def _is_stock(folder: Path) -> bool:
    config, tokenizer = (read_json_or_empty(folder / name) for name in ("config.json", "tokenizer_config.json"))
    # `transformers` copies our section into a config that it saves, and may save another tokenizer beside it.
    return "model_type" in config and any(file and "snakelm" not in file for file in (config, tokenizer))


def is_hub_name(name: str) -> bool:
    """Whether the name has the form `owner/model`, and no local folder is called `owner`."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(@\S+)?", name)) and not Path(name.partition("/")[0]).exists()


def is_adapter(folder: Path) -> bool:
    """Whether the folder holds a bare PEFT adapter. Our own LoRA snapshots don't count, as they are model folders."""
    is_snapshot = (folder / "config.json").is_file() and base_places(folder)
    return (folder / ADAPTER_CONFIG).is_file() and not is_snapshot


def named_base(adapter: Path) -> str:
    """The name of the base model in the adapter's config, with `@revision` if it gives one."""
    config = read_json_or_empty(adapter / ADAPTER_CONFIG)
    return "@".join(str(config[key]) for key in ("base_model_name_or_path", "revision") if config.get(key))


def adapter_base(adapter: Path) -> Path | str:
    """The adapter's base model: a folder or a Hub name. Weights beside the adapter come first, as in `transformers`."""
    weights = (path for pattern in ("model*.safetensors", "pytorch_model*.bin") for path in adapter.glob(pattern))
    if (adapter / "config.json").is_file() and any(weights):
        return adapter
    name = named_base(adapter)
    is_as_we_wrote_it = not name or name in base_places(adapter)
    if is_as_we_wrote_it and (noted := base_of(adapter)):
        return noted
    places = (root / Path(name).expanduser() for root in (Path(), *adapter.resolve().parents))
    folder = next((place for place in places if name and (place / "config.json").is_file()), None)
    if not folder and not is_hub_name(name):
        raise UserError(
            f"{adapter / ADAPTER_CONFIG}: base_model_name_or_path: '{name}' is neither a model folder nor a Hub "
            "name. Set it to the model that the adapter was trained on."
        )
    return folder or name


def own_base(folder: Path) -> Path | None:
    """The base of an adapter, if that is a snakelm model folder and the adapter has no tokenizer of its own."""
    base = adapter_base(folder) if is_adapter(folder) else None
    if not isinstance(base, Path) or _is_stock(base):
        return None
    return base if base == folder or not (folder / "tokenizer_config.json").is_file() else None


def importer_of(name: str) -> str | None:
    """The module whose `adopt` imports this model. None for a snakelm model folder, which needs no import."""
    folder = Path(name).expanduser()
    if layout := layout_of(folder):
        return layout.module
    return STOCK_IMPORTER if _is_stock(folder) or is_adapter(folder) or is_hub_name(name) else None
