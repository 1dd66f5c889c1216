"""A config together with the model that it trains, which `init` may bring."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.config.base import flattened
from pipeline.config.families import FOREIGN_FAMILY, SAVED_FAMILIES, model_settings, saved_settings
from pipeline.config.loading import RawConfig, changed_model
from pipeline.config.model import ModelSettings
from pipeline.config.model_names import is_foreign_model, is_hub_name
from pipeline.config.own_code import admit_modules, trusting
from pipeline.config.root import Config
from pipeline.config.tokenizers import SAVED_TOKENIZERS, ForeignSettings, TokenizerSettings
from pipeline.errors import UserError
from pipeline.store.manifests import read_versioned

KEYED = False


@dataclass(frozen=True)
class Start:
    """The model that `init` names."""

    name: str
    folder: Path | None
    """None for a Hub name."""
    foreign: bool
    """Another tool wrote it."""
    changes: dict[str, Any]
    """The config's own keys for it."""


@dataclass(frozen=True)
class Setup:
    config: Config
    model: ModelSettings
    tokenizer: type[TokenizerSettings]
    start: Start | None = None

    @classmethod
    def without_start(cls, config: Config) -> "Setup":
        return cls(config, config.model, type(config.tokenizer))


def _changes_to(model: ModelSettings, raw: RawConfig, config: Config, where: str, *, foreign: bool) -> dict[str, Any]:
    """Refuses a key that would change the shape."""
    given = {key: value for key, value in (raw.values.get("model") or {}).items() if key != "size"}
    changes = {key: value for key, value in given.items() if key in model.free_keys & set(type(model).model_fields)}
    theirs = flattened(model.dump())
    ours = flattened(config.model.dump())
    for dotted in flattened({key: value for key, value in given.items() if key not in changes}):
        if foreign or ours.get(dotted) != theirs.get(dotted):
            has = "brings its own shape" if foreign else f"has model.{dotted} = {theirs.get(dotted)}, unlike the config"
            raise UserError(f"{where} {has}. Remove model.{dotted}.")
    return changes


def read_setup(raw: RawConfig) -> Setup:
    config = raw.validate()
    if not config.init:
        return Setup.without_start(config)
    key = f"{next(iter(config.stages))}.init"
    folder = Path(os.path.expanduser(config.init))
    where = f"{raw.place(key)}: {key}: {folder}"
    local = (folder / "config.json").is_file()
    if not local and not is_hub_name(config.init):
        raise UserError(f"{where} is not a model folder: it has no config.json. A Hub name is owner/model.")
    foreign = not local or is_foreign_model(folder)
    tokenizer: type[TokenizerSettings]
    if foreign:
        model = model_settings({"arch": FOREIGN_FAMILY}, SAVED_FAMILIES)
        tokenizer = ForeignSettings
    else:
        admit_modules(config.model.modules())
        with trusting(config.trust_remote_code):
            model = saved_settings(read_versioned(folder / "config.json", "snakelm")["model"], folder)
        tokenizer = SAVED_TOKENIZERS[read_versioned(folder / "tokenizer_config.json", "snakelm")["kind"]]
    changes = _changes_to(model, raw, config, where, foreign=foreign)
    model = changed_model(model, changes)
    start = Start(config.init, folder if local else None, foreign, changes)
    return Setup(raw.validate(model), model, tokenizer, start)
