"""A config together with the model that it trains, which `init` may bring."""

import os
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from pipeline.config.base import flattened
from pipeline.config.data_roles import DATA_ROLES, Use
from pipeline.config.families import FOREIGN_FAMILY, SAVED_FAMILIES, model_settings, saved_settings
from pipeline.config.foreign import STOCK_IMPORTER, importer_of, is_adapter, is_hub_name, layout_of, own_base
from pipeline.config.loading import RawConfig, changed_model
from pipeline.config.model import ModelSettings
from pipeline.config.own_code import admit_modules, trusting
from pipeline.config.root import Config
from pipeline.config.tokenizer_base import TokenizerSettings
from pipeline.config.tokenizers import SAVED_TOKENIZERS, ForeignSettings
from pipeline.errors import UserError
from pipeline.store.manifests import read_versioned

KEYED = False

NEED_TEXT = (
    *(role.key for role in DATA_ROLES.values() if role.use is Use.TRAINING),
    "data.chat_tokens",
    "eval.tasks",
    "pretrain.mask_documents",
)
"""The keys that need a tokenizer which can encode text. Token files may have come without one."""


@dataclass(frozen=True)
class Start:
    """The model that `init` names."""

    name: str
    folder: Path | None
    """None for a Hub name."""
    importer: str | None
    """The module that imports it, if another tool wrote the folder."""
    changes: dict[str, Any]
    """The keys under `model:` that the config changes in it."""


@dataclass(frozen=True)
class Setup:
    config: Config
    model: ModelSettings
    tokenizer: type[TokenizerSettings]
    start: Start | None = None
    stand_in: TokenizerSettings | None = None
    """A placeholder tokenizer, for token files that came without theirs."""

    @classmethod
    def without_start(cls, config: Config) -> "Setup":
        return cls(config, config.model, type(config.tokenizer))


def _changes_to(model: ModelSettings, raw: RawConfig, config: Config, where: str, *, foreign: bool) -> dict[str, Any]:
    """The config's changes to the `init` model. A key that would change its shape is refused."""
    given = {key: value for key, value in (raw.values.get("model") or {}).items() if key != "size"}
    changes = {key: value for key, value in given.items() if key in model.free_keys & set(type(model).model_fields)}
    theirs = flattened(model.dump())
    ours = flattened(config.model.dump())
    for dotted in flattened({key: value for key, value in given.items() if key not in changes}):
        if foreign or ours.get(dotted) != theirs.get(dotted):
            has = "brings its own shape" if foreign else f"has model.{dotted} = {theirs.get(dotted)}, unlike the config"
            raise UserError(f"{where} {has}. Remove model.{dotted}.")
    return changes


def _brought(folder: Path, importer: str | None, config: Config) -> tuple[ModelSettings, type[TokenizerSettings]]:
    if layout := layout_of(folder):
        return layout.settings(folder), ForeignSettings
    if base := own_base(folder):
        return _brought(base, None, config)
    if importer:
        return model_settings({"arch": FOREIGN_FAMILY}, SAVED_FAMILIES), ForeignSettings
    admit_modules(config.model.modules())
    with trusting(config.trust_remote_code):
        model = saved_settings(read_versioned(folder / "config.json", "snakelm")["model"], folder)
    tokenizer = SAVED_TOKENIZERS[read_versioned(folder / "tokenizer_config.json", "snakelm")["kind"]]
    return model if model.size else model.with_preset(), tokenizer


def _setup(raw: RawConfig) -> Setup:
    config = raw.validate()
    if not config.init:
        tokens = config.data.tokens
        stand_in = config.tokenizer.stand_in(tokens.home) if tokens else None
        return Setup(config, config.model, type(stand_in or config.tokenizer), stand_in=stand_in)
    key = f"{next(iter(config.stages))}.init"
    folder = Path(os.path.expanduser(config.init))
    where = f"{raw.place(key)}: {key}: {folder}"
    local = (folder / "config.json").is_file() or is_adapter(folder)
    if not local and not is_hub_name(config.init):
        raise UserError(f"{where} is not a model folder: it has no config.json. A Hub name is owner/model.")
    importer = importer_of(config.init)
    model, tokenizer = _brought(folder, importer, config)
    changes = _changes_to(model, raw, config, where, foreign=importer == STOCK_IMPORTER)
    model = changed_model(model, changes)
    start = Start(config.init, folder if local else None, importer, changes)
    return Setup(raw.validate(model), model, tokenizer, start)


def _check_warmups(raw: RawConfig, config: Config) -> None:
    """Refuses a warm-up that the user set and that reaches into the decay. The trainer shortens any other to fit."""
    for name, stage in config.stages.items():
        key = f"{name}.warmup"
        steps = None if stage.continue_from else config.known_steps(name)
        longest = steps and stage.longest_warmup(steps)
        if key in raw.given_keys and longest is not None and stage.warmup != "auto" and stage.warmup > longest:
            raise UserError(
                f"{raw.place(key)}: {key}: its {stage.warmup} steps reach into the decay, which starts at step "
                f"{longest} of {steps}. Lower it, or {name}.decay_fraction."
            )


def _check_needs_no_text(raw: RawConfig, config: Config) -> None:
    for key in NEED_TEXT:
        if attrgetter(key)(config):
            raise UserError(f"{raw.place(key)}: {key}: needs the tokenizer, and the token files came without it")


def read_setup(raw: RawConfig) -> Setup:
    setup = _setup(raw)
    _check_warmups(raw, setup.config)
    if not setup.tokenizer.has_text:
        _check_needs_no_text(raw, setup.config)
    return setup
