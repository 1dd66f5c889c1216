"""Plans the model that `init` names: a folder of ours as it is, and any other model through the `adopt` stage."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.config.base import flattened
from pipeline.config.families.hub import HubSettings
from pipeline.config.loading import RawConfig, changed_model
from pipeline.config.models import ModelSettings, saved_settings
from pipeline.config.root import Config
from pipeline.config.tokenizers import SAVED_TOKENIZERS, ForeignSettings, TokenizerSettings
from pipeline.errors import UserError
from pipeline.planning.files import visible_files
from pipeline.planning.graph import Graph
from pipeline.store.jobs import Job
from pipeline.store.manifests import is_foreign_model, is_hub_name, read_versioned


@dataclass(frozen=True)
class Start:
    model: ModelSettings
    changes: dict[str, Any]
    """The config's own keys for it."""
    tokenizer: type[TokenizerSettings]
    files: dict[str, Path]
    """Of a folder of ours."""
    adopted: Job | None = None


def plan_start(graph: Graph, raw: RawConfig, config: Config) -> Start:
    name, key = config.init or "", f"{next(iter(config.stages))}.init"
    folder, where = Path(os.path.expanduser(name)), f"{raw.place(key)}: {key}"
    given = {key: value for key, value in (raw.values.get("model") or {}).items() if key != "size"}
    local = (folder / "config.json").is_file()
    if not local and not is_hub_name(name):
        raise UserError(f"{where}: {folder} is not a model folder: it has no config.json. A Hub name is owner/model.")
    files = visible_files(folder) if local else {}
    files = {name: path for name, path in files.items() if "/" not in name and name != "README.md"}
    foreign = not local or is_foreign_model(folder)
    model = (
        HubSettings.model_validate({})
        if foreign
        else saved_settings(read_versioned(folder / "config.json", "snakelm")["model"])
    )
    changes = {key: value for key, value in given.items() if key in model.free_keys & set(type(model).model_fields)}
    theirs, ours = flattened(model.dump()), flattened(config.model.dump())
    for dotted in flattened({key: value for key, value in given.items() if key not in changes}):
        if foreign or ours[dotted] != theirs.get(dotted):
            has = "brings its own shape" if foreign else f"has model.{dotted} = {theirs.get(dotted)}, unlike the config"
            raise UserError(f"{where}: {folder} {has}. Remove model.{dotted}.")
    model = changed_model(model, changes)
    if not foreign:
        kind = read_versioned(folder / "tokenizer_config.json", "snakelm")["kind"]
        return Start(model, changes, SAVED_TOKENIZERS[kind], files)
    settings = {"hub": None if local else name, "chats": bool(config.data.has_chats or config.data.preferences)}
    return Start(model, changes, ForeignSettings, {}, graph.add("adopt", "adopt", settings, files=files))
