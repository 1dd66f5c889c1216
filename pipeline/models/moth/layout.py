"""The folders of upstream's tiny-agent: `config.json` and `model.safetensors`, with `tokenizer.json` one folder up."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pipeline.config.foreign import FolderLayout
from pipeline.config.loading import RawConfig
from pipeline.config.model import ModelSettings
from pipeline.errors import UserError
from pipeline.models.moth.settings import MothSettings
from pipeline.store.atomic import read_json

RENAMED = {"d_model": "width", "n_layers": "layers", "n_heads": "heads"}
KEYS = (*RENAMED, "head_dim", "n_kv_heads", "kv_group", "swa_window", "ffn_mult", "rope_base", "max_seq_len")
KEYS += ("logit_softcap", "engram_layers", "engram_orders", "engram_heads", "engram_head_dim", "engram_rows_per_head")
TOKENIZER = "tokenizer.json"


def upstream_config(settings: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    return {"vocab_size": vocab_size} | {key: settings[RENAMED.get(key, key)] for key in KEYS}


class TinyAgentLayout(FolderLayout):
    module = "pipeline.models.moth.upstream"
    files = (TOKENIZER, "base/config.json", "base/model.safetensors")

    def recognises(self, config: Mapping[str, Any]) -> bool:
        return "d_model" in config and not {"kv_group", "swa_window", "engram_layers"}.isdisjoint(config)

    def settings(self, folder: Path) -> MothSettings:
        path = folder / "config.json"
        config = read_json(path)
        if unknown := sorted(config.keys() - {"vocab_size", *KEYS}):
            raise UserError(f"{path}: has {', '.join(unknown)}, of a newer tiny-agent than snakelm knows")
        values = {RENAMED.get(key, key): config[key] for key in KEYS if key in config}
        try:
            settings = MothSettings.model_validate(values | {"size": "tiny-agent"})
        except ValidationError as error:
            raise UserError(RawConfig({}, {"": str(path)}).describe(error)) from None
        return settings.with_preset()

    def inputs(self, folder: Path) -> dict[str, Path]:
        places = (folder, Path(os.path.normpath(folder / "..")), folder.resolve().parent)  # It may be a link.
        tokenizer = next((place / TOKENIZER for place in places if (place / TOKENIZER).is_file()), None)
        if tokenizer is None:
            raise UserError(f"{folder}: needs the {TOKENIZER} of tiny-agent, in it or one folder up")
        if not (folder / "model.safetensors").is_file():
            raise UserError(f"{folder}: has no model.safetensors")
        return {name: folder / name for name in ("config.json", "model.safetensors")} | {TOKENIZER: tokenizer}

    def obstacle(self, model: ModelSettings) -> str | None:
        if not isinstance(model, MothSettings):
            return f"needs a moth model, and this is a {model.arch} model"
        if model.engram_layers and model.engram_boundaries != "rows":
            return "needs a model that was trained with model.engram_boundaries: rows, as upstream's code hashes"
        return None
